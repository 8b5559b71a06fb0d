"""Finds the changes between two files that would break callers or saved models."""

from __future__ import annotations

from collections.abc import Iterator

from . import dtypes
from .ir import expr as ex
from .ir import primitives as p
from .ir.algebra import same
from .ir.expr import Expr, Kind
from .ir.graph import Argument, Bind, Op, Spec
from .ir.tensor import Contents, Tensor

_NEW_OP = "add a new op that `extends` this one instead"


def breaks(old: Spec, new: Spec) -> list[str]:
    """Each break with its safe form. Private ops, whose names start with '_', may change freely."""
    found = []
    if old.namespace != new.namespace:
        found.append(f"the namespace '{old.namespace}' is now '{new.namespace}'; keep the old one")
    for name, op in old.ops.items():
        if op.public and name not in new.ops:
            found.append(f"{name}: the op is gone; keep it, beside any op that takes its place")
        elif op.public:
            changes = (*_arguments(op, new.ops[name]), *_results(op, new.ops[name]))
            found += [f"{name}: {change}" for change in changes]
    return found


def _tensor(op: Op, name: str) -> Tensor | None:
    return next((tensor for tensor in op.tensors.values() if tensor.name == name), None)


def _arguments(old: Op, new: Op) -> Iterator[str]:
    names = [arg.name for arg in new.args]
    for place, arg in enumerate(old.args):
        if arg.name not in names:
            yield f"the argument '{arg.name}' is gone or renamed; keep it under that name"
            continue
        if names.index(arg.name) != place:
            moved = f"from place {place + 1} to {names.index(arg.name) + 1}"
            yield f"the argument '{arg.name}' moved {moved}; keep the order, and add new ones last"
        yield from _argument(arg, new.args[names.index(arg.name)])
        if (before := _tensor(old, arg.name)) and (after := _tensor(new, arg.name)):
            yield from _accepted(before, after)
            if any(b.names != {arg.name} for b in _changed_sizes(old, new, arg.name)):
                yield f"'{arg.name}' must now have another shape; {_NEW_OP}"
        if _demands(new, arg.name) - _demands(old, arg.name) or _least(new, arg.name) > _least(
            old, arg.name
        ):
            yield f"'{arg.name}' must now hold more than it did; 'holds' may only be loosened"
    for arg in new.args:
        if arg.default is None and all(arg.name != known.name for known in old.args):
            yield f"the new argument '{arg.name}' has no default; give it one that changes nothing"
    for name in {g.argument for g in old.gradients} - {g.argument for g in new.gradients}:
        yield f"'{name}' no longer has a gradient; keep its entry under 'backward'"
    if old.replaces and old.replaces != new.replaces:
        yield f"it no longer replaces {old.replaces}; keep 'replaces'"


def _least(op: Op, name: str) -> int:
    known = op.contents.get(name, Contents())
    return known.low if known.bound is None else 0


def _demands(op: Op, name: str) -> set[str]:
    known = op.contents.get(name, Contents())
    return {
        key for key in ("bound", "ascending", "from_zero", "limit", "total") if getattr(known, key)
    }


def _changed_sizes(old: Op, new: Op, name: str, renamed: str = "") -> list[Expr]:
    """The new sizes that differ. Each is in terms of the arguments, whatever its name."""

    vectors = {tensor.name for tensor in old.tensors.values() if _ranks(tensor) == {1}}

    def counted(size: Expr) -> Expr:
        """What had to be a vector has as many elements as rows, even if it is now read flat."""
        is_vector = size.op is p.SIZE and size.args[0].value in vectors
        return p.measure(p.NUMEL, size.args[0]) if is_vector else size

    def sizes(op: Op, tensor: Tensor | None) -> list[Expr]:
        meanings = {s.name: s.value for s in op.program if isinstance(s, Bind) and not s.each}
        meanings |= {total.name: p.name("total_", Kind.INT) for total in op.totals}
        plain = tensor.shape if tensor and not (tensor.each or tensor.spread) else ()
        return [ex.rewrite(ex.substitute(size, meanings), counted) for size in plain]

    pairs = zip(
        sizes(old, _tensor(old, name)), sizes(new, _tensor(new, renamed or name)), strict=False
    )
    return [b for a, b in pairs if not same(a, b)]


def _argument(old: Argument, new: Argument) -> Iterator[str]:
    widened = new.type.replace("SymInt", "int") == old.type.replace("SymInt", "int") + "?"
    symbolic = new.type.replace("SymInt", "int") == old.type and "SymInt" in new.type
    if (new.type != old.type and not widened and not symbolic) or old.on_host != new.on_host:
        yield f"'{old.name}' changed from {old.type} to {new.type}; {_NEW_OP}"
    if old.default is not None and new.default != old.default:
        change = "is gone" if new.default is None else f"is now {new.default}"
        yield f"the default {old.default} of '{old.name}' {change}; keep it, or {_NEW_OP}"


def _accepted(old: Tensor, new: Tensor) -> Iterator[str]:
    if dropped := tuple(dtype for dtype in old.dtypes if dtype not in new.dtypes):
        yield f"'{old.name}' no longer takes {dtypes.listing(dropped)}; dtypes may only be added"
    if not _ranks(old) <= _ranks(new):
        yield f"'{old.name}' no longer takes every number of dimensions that it did; {_NEW_OP}"


def _ranks(tensor: Tensor) -> set[int]:
    least = 0 if tensor.flat else 1 if tensor.packed else len(tensor.shape) - bool(tensor.spread)
    return set(range(least, 64)) if tensor.flat or tensor.trailing or tensor.spread else {least}


def _results(old: Op, new: Op) -> Iterator[str]:
    before, after = ([result.name for result in op.results] for op in (old, new))
    if old.result_types != new.result_types or len(before) != len(after):
        was, now = (", ".join(f"{r.type} {r.name}" for r in op.results) for op in (old, new))
        form = " as one list" * new.returns_list
        yield f"the results changed from ({was}) to ({now}){form}; {_NEW_OP}"
        return
    for place, (a, b) in enumerate(zip(old.results, new.results, strict=True)):
        if a.name != b.name and a.name in after:
            yield f"the result '{a.name}' is no longer in place {place + 1}; keep the order"
        elif _dtype_of(a.tensor) != _dtype_of(b.tensor):
            change = f"from {_dtype_of(a.tensor)} to {_dtype_of(b.tensor)}"
            yield f"the dtype of '{a.name}' changed {change}; {_NEW_OP}"
        elif not _ranks(a.tensor) <= _ranks(b.tensor) or _changed_sizes(old, new, a.name, b.name):
            yield f"'{a.name}' has another shape; {_NEW_OP}"


def _dtype_of(result: Tensor) -> str:
    return f"that of {result.dtype_source.name}" if result.like else result.dtypes[0].name
