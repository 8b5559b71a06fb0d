"""The GPU's benchmark."""
