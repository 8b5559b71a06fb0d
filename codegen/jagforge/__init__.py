"""jagforge turns YAML descriptions of sparse and jagged PyTorch ops into running extensions."""

from __future__ import annotations

import os
from types import ModuleType
from typing import TYPE_CHECKING

from .diagnostics import SpecError, UserError
from .version import __version__

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["SpecError", "UserError", "__version__", "load", "uniform"]


def load(path: str | os.PathLike[str]) -> ModuleType:
    """Generate, build and import the ops of a YAML file, and return their module.

    What is built is cached. Loading a file again after an edit puts the new code in place of the
    old, also behind `torch.ops`. That is refused if an op's schema has changed or an op is gone,
    as torch cannot forget an op. Raises `SpecError` with every mistake in the file.
    """
    from pathlib import Path

    from .check import read_spec

    spec = read_spec(Path(path))
    from .extension import load_spec  # imports torch

    return load_spec(spec)


def uniform(key: Tensor, *integers: Tensor | int) -> Tensor:
    """The language's `uniform` in plain PyTorch: float32, in the integers' broadcast shape."""
    from .reference import draws  # imports torch

    return draws.uniform(key, *integers)
