"""Finds the changes between two files that would break callers or saved models."""

from __future__ import annotations

from collections.abc import Iterator

from . import dtypes
from .ir.algebra import all_same, at_most, same
from .ir.dependence import left_out
from .ir.expr import Expr
from .ir.graph import Argument, Op, Spec
from .ir.tensor import Contents, Tensor
from .signature import Signature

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
            before = Signature(op)
            after = Signature(new.ops[name], before)
            changes = (*_arguments(before, after), *_results(before, after), *_uses(op, after.op))
            found += [f"{name}: {change}" for change in changes]
    served = {r.name for r in new.replacements} | {op.replaces for op in new.ops.values()}
    gone = (r.name for r in old.replacements if r.name not in served)
    found += [f"{name} is no longer replaced; keep its entry" for name in gone]
    keywords = {group.keyword for group in new.modules}
    lost = (group.keyword for group in old.modules if group.keyword not in keywords)
    return found + [f"take_over() no longer takes '{name}'; keep its entry" for name in lost]


def _arguments(old: Signature, new: Signature) -> Iterator[str]:
    names = [arg.name for arg in new.op.stated_args]
    for place, arg in enumerate(old.op.stated_args):
        if arg.name not in names:
            yield f"the argument '{arg.name}' is gone or renamed; keep it under that name"
            continue
        if names.index(arg.name) != place:
            moved = f"from place {place + 1} to {names.index(arg.name) + 1}"
            yield f"the argument '{arg.name}' moved {moved}; keep the order, and add new ones last"
        yield from _argument(arg, new.op.args[names.index(arg.name)])
        if not all_same(old.count(arg.name), new.count(arg.name)):
            yield f"'{arg.name}' must now have another number of items or parts; {_NEW_OP}"
        if (before := old.op.tensor(arg.name)) and (after := new.op.tensor(arg.name)):
            yield from _accepted(old, before, new, after)
        if _holds_more(old, new, arg.name):
            yield f"'{arg.name}' must now hold more than it did; 'holds' may only be loosened"
    for arg in new.op.stated_args:
        if arg.default is None and all(arg.name != known.name for known in old.op.args):
            yield f"the new argument '{arg.name}' has no default; give it one that changes nothing"


def _uses(old: Op, new: Op) -> Iterator[str]:
    before, after = ({g.argument for g in op.gradients if g.formula} for op in (old, new))
    for name in sorted(before - after):
        yield f"'{name}' no longer has a gradient; keep its entry under 'backward'"
    for argument, result in sorted(set(left_out(new)) - set(left_out(old))):
        if argument in before & after:
            yield f"'{argument}' no longer gets a gradient from '{result}'; keep that term"
    if old.replaces and old.replaces != new.replaces:
        yield f"it no longer replaces {old.replaces}; keep 'replaces'"


def _holds_more(old: Signature, new: Signature, name: str) -> bool:
    had, has = (side.op.contents.get(name, Contents()) for side in (old, new))

    def tighter(before: Expr | None, after: Expr | None) -> bool:
        return bool(after and not (before and at_most(old.term(before), new.term(after))))

    return bool(
        has.low > (had.low if had.bound is None else 0)
        or (has.least is not None and (had.least is None or has.least > had.least))
        or tighter(had.bound, has.bound)
        or tighter(had.limit, has.limit)
        or (has.total and not (had.total and same(old.term(had.total), new.term(has.total))))
        or (has.starts and not had.starts)
        or has.ascending > had.ascending
        or has.from_zero > had.from_zero
    )


def _argument(old: Argument, new: Argument) -> Iterator[str]:
    widened = new.type.replace("SymInt", "int") == old.type.replace("SymInt", "int") + "?"
    symbolic = new.type.replace("SymInt", "int") == old.type and "SymInt" in new.type
    if (new.type != old.type and not widened and not symbolic) or old.on_host != new.on_host:
        yield f"'{old.name}' changed from {old.type} to {new.type}; {_NEW_OP}"
    if old.mutable != new.mutable:
        yield f"'{old.name}' is {'now' if new.mutable else 'no longer'} updated in place; {_NEW_OP}"
    if old.default is not None and new.default != old.default:
        change = "is gone" if new.default is None else f"is now {new.default}"
        yield f"the default {old.default} of '{old.name}' {change}; keep it, or {_NEW_OP}"


def _accepted(old: Signature, before: Tensor, new: Signature, after: Tensor) -> Iterator[str]:
    name = before.name
    if dropped := tuple(dtype for dtype in before.dtypes if dtype not in after.dtypes):
        yield f"'{name}' no longer takes {dtypes.listing(dropped)}; dtypes may only be added"
    elif after.like and (old.dtype(before) != new.dtype(after)):
        yield f"the dtype of '{name}' must now be {new.dtype(after)}; {_NEW_OP}"
    if not new.takes_shape(after, before):
        yield f"'{name}' must now have another shape; {_NEW_OP}"
    if not all_same(old.side_by_side(before), new.side_by_side(after)):
        yield f"the parts of '{name}' now lie otherwise; {_NEW_OP}"


def _results(old: Signature, new: Signature) -> Iterator[str]:
    before, after = ([result.name for result in side.op.results] for side in (old, new))
    if old.op.result_types != new.op.result_types or len(before) != len(after):
        was, now = (", ".join(f"{r.type} {r.name}" for r in s.op.results) for s in (old, new))
        form = " as one list" if new.op.returns_list else ""
        yield f"the results changed from ({was}) to ({now}){form}; {_NEW_OP}"
        return
    for place, pair in enumerate(zip(old.op.results, new.op.results, strict=True)):
        a, b = (result.tensor for result in pair)
        if a.name != b.name and a.name in after:
            yield f"the result '{a.name}' is no longer in place {place + 1}; keep the order"
            continue
        if old.dtype(a) != new.dtype(b):
            change = f"from {old.dtype(a)} to {new.dtype(b)}"
            yield f"the dtype of '{a.name}' changed {change}; {_NEW_OP}"
        if not all_same((*old.count(a.name), *old.shape(a)), (*new.count(b.name), *new.shape(b))):
            yield f"'{a.name}' has another shape; {_NEW_OP}"
        if not all_same(old.side_by_side(a), new.side_by_side(b)):
            yield f"the parts of '{a.name}' now lie otherwise; {_NEW_OP}"
        if old.term(a.when) is not new.term(b.when):
            yield f"'{a.name}' is now present under another condition; {_NEW_OP}"
