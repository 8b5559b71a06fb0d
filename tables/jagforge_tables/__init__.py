"""Embedding tables that train during backward, on kernels that jagforge generates."""

from .module import EmbeddingTables
from .optimizer import Optimizer

__all__ = ["EmbeddingTables", "Optimizer"]
