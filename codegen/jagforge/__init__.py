"""jagforge turns YAML descriptions of sparse and jagged PyTorch ops into running extensions."""

__version__ = "0.1.0"
