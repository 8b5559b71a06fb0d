"""The patterns that a step can use.

A module here has all that is particular to its patterns, but for their kernels: it reads their
keys, and its sinks give their definitions, their launches and their adjoints.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..frontend.step import StepReader

COMMON_KEYS = ("for", "when", "let", "cases", "require")


@dataclass(frozen=True)
class Pattern:
    read: Callable[[StepReader], None]
    own_keys: tuple[str, ...]

    @property
    def keys(self) -> tuple[str, ...]:
        return (*COMMON_KEYS, *self.own_keys)


@cache
def built_in() -> dict[str, Pattern]:
    """The `PATTERNS` of every module here."""
    modules = (
        importlib.import_module(f".{m.name}", __name__) for m in pkgutil.iter_modules(__path__)
    )
    return dict(sorted(i for module in modules for i in getattr(module, "PATTERNS", {}).items()))
