"""Finds and replaces the expressions and tensors in any part of the graph, by its fields."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import is_dataclass, replace
from typing import Any, TypeVar

from .expr import Expr, Rule, rewriter
from .tensor import Tensor

T = TypeVar("T")


def _parts(value: Any) -> Collection[Any]:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, dict):
        return value.values()
    return vars(value).values() if hasattr(type(value), "__dataclass_fields__") else ()


def _leaves(value: Any) -> Iterator[Expr | Tensor]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, Expr | Tensor):
            yield item
        else:
            pending += reversed([*_parts(item)])


def exprs_in(value: object) -> list[Expr]:
    """Not those in the types of tensors."""
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Expr)]


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Tensor)]


def mapped(value: T, rule: Rule, retype: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> T:
    """A copy, with `rule` applied to each expression and `retype` to each tensor."""

    def visit(item: Any) -> Any:
        if isinstance(item, Expr | Tensor):
            return rule(item) if isinstance(item, Expr) else retype(item)
        if isinstance(item, tuple):
            return tuple(map(visit, item))
        if isinstance(item, dict):
            return {key: visit(entry) for key, entry in item.items()}
        if is_dataclass(item) and not isinstance(item, type) and any(_leaves(item)):
            return replace(item, **{key: visit(entry) for key, entry in vars(item).items()})
        return item

    result: T = visit(value)
    return result


def replacing(old: Expr, new: Expr) -> Rule:
    return rewriter(lambda expr: new if expr is old else expr)
