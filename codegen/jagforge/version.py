"""The version of jagforge, which any layer may read."""

__version__ = "0.3.0"
