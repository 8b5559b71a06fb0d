"""The tensors within arguments and results: how to find them, change them and show them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

Arguments = dict[str, Any]


def changed(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """The same lists and dicts, around the changed tensors."""
    if isinstance(value, dict):
        return {name: changed(item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [changed(item, change) for item in value]
    return change(value) if isinstance(value, Tensor) else value


def replaced(value: Any, tensors: Iterable[Tensor]) -> Any:
    """With other tensors, in order."""
    rest = iter(tensors)
    return changed(value, lambda _: next(rest))


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def source_of(value: Any) -> str:
    """Python that makes the value again."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(source_of, value))}]"
    if not isinstance(value, Tensor):
        return re.sub(r"\b(nan|inf)\b", r"torch.\1", repr(value))
    if value.numel() == 0:
        return f"torch.empty({list(value.shape)}, dtype={value.dtype})"
    return f"torch.tensor({source_of(value.tolist())}, dtype={value.dtype})"


def _outline(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"<{value.dtype} {list(value.shape)}>"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_outline, value[:8]))}{', ...' if value[8:] else ''}]"
    return source_of(value)


def call_source(function: str, arguments: Arguments) -> str:
    small = sum(map(Tensor.numel, tensors_in(arguments))) <= 2000
    shown = "".join(
        f"    {k}={(source_of if small else _outline)(v)},\n" for k, v in arguments.items()
    )
    return f"{function}(\n{shown})"
