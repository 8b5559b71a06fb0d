"""The version of jagforge, which any layer may read."""

__version__ = "0.2.0"
