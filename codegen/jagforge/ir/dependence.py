"""Which floating arguments reach which tensors, in a way that has a derivative."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from . import primitives as p
from .algebra import same
from .analysis import root_name
from .expr import FLOATS, Expr, Kind, walk, walk_while
from .formula import Formula, Item, OpCall, Saved, Upstream
from .graph import Bind, Check, Op
from .simplify import simplified
from .step import Step, value_key
from .tensor import Tensor
from .traverse import exprs_in


def is_smooth(expr: Expr) -> bool:
    """Whether a gradient can pass through the node."""
    return expr.kind in FLOATS and expr.op is not p.DETACH


def smooth_leaves(*roots: Expr) -> Iterator[Expr]:
    """The loads and variables that a value has a derivative by."""
    return (expr for expr in walk_while(is_smooth, *roots) if expr.op in (p.LOAD, p.NAME))


def flows(step: Step) -> Iterator[tuple[str, str]]:
    """Each tensor that the step writes, with each that it is computed or moved from."""
    yield from ((move.target.ref.name, move.source.ref.name) for move in step.sink.moves)
    values = step.values
    written = [(t, value) for t in step.writes for key, value in values if key == value_key(t)]
    terms = {r.name: [value for key, value in values if key == r.key] for r in step.sink.reductions}
    for target, value in (*written, *step.sink.computed):
        reduced = (t for e in smooth_leaves(value) if e.op is p.NAME for t in terms.get(e.name, ()))
        loads = (e for e in smooth_leaves(value, *reduced) if e.op is p.LOAD)
        yield from ((target.ref.name, root_name(load)) for load in loads)


def sources(op: Op) -> dict[str, frozenset[str]]:
    """For each floating tensor, by its name in expressions: the arguments that it depends on."""
    found = {t.ref.name: frozenset([t.name]) for t in op.tensor_args if t.is_floating}
    for step in op.steps:
        for target, source in flows(step):
            if op.tensors[target].is_floating:
                found[target] = found.get(target, frozenset()) | found.get(source, frozenset())
    return found


def results_reached(op: Op, arguments: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """For each of these arguments, the results that depend on it."""
    found = sources(op)
    return {
        name: tuple(r.name for r in op.results if name in found.get(r.tensor.ref.name, ()))
        for name in arguments
    }


def lists_of_length(op: Op, count: Expr) -> frozenset[str]:
    """The names of the lists, of tensors or of integers, that provably have this length."""
    lengths = {t.name: t.each.stop for t in op.tensors.values() if t.each and t.is_list}
    bound = {s.name: s.each.stop for s in op.program if isinstance(s, Bind) and s.each}
    lengths |= {**bound, **op.lengths}
    return frozenset(name for name, size in lengths.items() if same(size, count))


def is_itemwise(op: Op, count: Expr) -> bool:
    """Whether the op treats each item of its lists of this length by itself.

    Then a caller may leave an item out of all those lists, and get the same results without that
    item. It is so if the lists are indexed only by a loop over all items, and if neither that
    loop's variable nor the length is used as a number.
    """
    lists = lists_of_length(op, count)

    def is_counter(expr: Expr) -> bool:
        """Whether it is the variable of a loop over all the items."""
        if expr.stripped.op is not p.INDEX:
            return False
        stop = expr.stripped.stop.stripped
        return same(stop, count) or (stop.op is p.COUNT and stop.args[0].stripped.name in lists)

    def keeps_items_apart(expr: Expr) -> bool:
        if expr.op in (p.ITEM, p.ENTRY) and expr.args[0].stripped.name in lists:
            return is_counter(expr.args[1])
        if expr.op.transparent or expr.op in (p.COUNT, p.GIVEN):
            return True
        if expr.op in (p.BELOW, p.EQ, p.NE) and same(expr.args[1], count):
            return is_counter(expr.args[0]) or expr.args[0].op is p.COUNT
        return not any(is_counter(e) or _names_any(e, lists | count.reads) for e in expr.operands)

    values = [expr for step in op.steps for expr in step.body]
    values += [s.value for s in op.program if isinstance(s, Bind) and not s.free]
    values += [s.value for s in op.program if isinstance(s, Check) and simplified(s.value).can_fail]
    values += [size for tensor in op.tensors.values() for size in tensor.shape]
    operands = [e for step in op.steps for e in (step.when, *exprs_in(step.sink))]
    loops = (step for step in op.steps if any(map(is_counter, step.all_levels)))
    return (
        not any(is_counter(e) or _names_any(e, count.reads) for e in (*values, *operands))
        and all(map(keeps_items_apart, walk(*values, *operands)))
        and all(not step.outputs or all(t.is_list for t in step.outputs) for step in loops)
    )


def _names_any(expr: Expr, names: frozenset[str]) -> bool:
    """Whether it is one of these names of numbers or lists."""
    name = expr.stripped
    return name.op is p.NAME and name.kind is not Kind.TENSOR and name.name in names


def left_out(op: Op) -> list[tuple[str, str]]:
    """Each argument and result with a derivative between them that `backward` does not give."""
    given = {gradient.argument: gradient for gradient in op.gradients}
    stated = (tensor.name for tensor in op.tensor_args if tensor.name not in op.to_derive)
    return [
        (name, result)
        for name, results in results_reached(op, stated).items()
        for result in results
        if name not in given or given[name].leaves_out(result)
    ]


def per_item(
    op: Op, argument: Tensor, formula: Formula, ops: Mapping[str, Op | None]
) -> frozenset[str]:
    """The lists that may be cut down to the items whose gradient is wanted. Often none."""
    call = formula.of if isinstance(formula, Item) else formula
    callee = ops[call.op] if isinstance(call, OpCall) else None
    if not (argument.each and argument.is_list and callee and isinstance(call, OpCall)):
        return frozenset()
    each = callee.results[formula.index if isinstance(formula, Item) else 0].tensor.each
    if each is None or not is_itemwise(callee, each.stop):
        return frozenset()
    ours, theirs = lists_of_length(op, argument.each.stop), lists_of_length(callee, each.stop)
    for param, value in zip(callee.args, call.args, strict=True):
        if isinstance(value, Upstream | Saved):
            fits = (value.result in ours) == (param.name in theirs)
        elif isinstance(value, Expr) and param.name in theirs:
            fits = value.stripped.op is p.NAME and value.stripped.name in ours
        elif isinstance(value, Expr):
            fits = value.reads.isdisjoint(ours | argument.each.stop.reads)
        else:
            fits = not isinstance(value, OpCall | Item | tuple)
        if not fits:
            return frozenset()
    return ours
