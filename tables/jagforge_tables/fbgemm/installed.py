"""Puts our classes in the place of an installed FBGEMM's, in every module that has imported them.

TorchRec passes a variable batch's sizes only to tables that are instances of those names, and
tables that are built on one side of a change may be used on the other. So while ours are in place,
FBGEMM's tables count as their instances; and once they are not, ours refuse to run.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

displaced: dict[type, type] = {}  # FBGEMM's class, for each of ours that is in its place


class Replacing(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return super().__instancecheck__(instance) or isinstance(instance, displaced.get(cls, ()))


@contextmanager
def replacing(module: str, classes: Mapping[str, type]) -> Iterator[None]:
    theirs = {name: getattr(importlib.import_module(module), name) for name in classes}
    for name, ours in classes.items():
        displaced[ours] = theirs[name]
        _rebind(name, theirs[name], ours)
    try:
        yield
    finally:
        for name, ours in classes.items():
            _rebind(name, ours, displaced.pop(ours))


def _rebind(name: str, old: type, new: type) -> None:
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})  # `getattr` of the name would wake lazy modules
        if names.get(name) is old:
            names[name] = new
