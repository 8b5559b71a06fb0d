"""Interpreting a call takes far longer than running it, so the back ends share that work.

They run in different processes, so what one has drawn and interpreted goes through a file.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from ..compile.cache import digest, write_whole
from ..ir.graph import Op

Function = TypeVar("Function", bound=Callable[..., Any])

_folders: list[Path] = []


@contextmanager
def sharing_in(folder: Path) -> Iterator[None]:
    """An op is known there by its name, so a folder serves the ops of one file."""
    _folders.append(folder)
    try:
        yield
    finally:
        _folders.pop()


def shared(function: Function) -> Function:
    """For a function whose result is decided by an op and the positional arguments after it."""

    @wraps(function)
    def once(op: Op, *settings: Any, **hints: Any) -> Any:
        if not _folders:
            return function(op, *settings, **hints)
        path = _folders[-1] / digest(f"{function.__name__} {op.name} {settings}".encode())
        if path.exists():
            return torch.load(path, weights_only=False)
        found, saved = function(op, *settings, **hints), io.BytesIO()
        torch.save(found, saved)
        with suppress(OSError):  # on a full disk, the next process does the work again
            write_whole(path, saved.getvalue())
        return found

    return cast(Function, once)
