"""The arguments of a backward op, with their checks. Anyone can call it, so it trusts none."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ..ir import arithmetic as ar
from ..ir import primitives as p
from ..ir.analysis import for_all
from ..ir.common_steps import TOTAL
from ..ir.expr import Expr, Kind, node
from ..ir.formula import Apply, Formula, OpCall, Saved, TypeOf, Upstream, Wanted
from ..ir.graph import (
    Argument,
    Bind,
    Check,
    CheckDType,
    Op,
    Result,
    Split,
    Statement,
    Total,
    result_of_size,
    results_of_sizes,
)
from ..ir.step import Step
from ..ir.tensor import Role, Tensor
from ..ir.traverse import mapped
from .backward import Backward, seen_as, standalone
from .computed import Gradients
from .liveness import live_part
from .residuals import Residuals


class Signature:
    def __init__(
        self, back: Gradients, wanted: Mapping[str, Expr], reached: Collection[str]
    ) -> None:
        """Declares the gradient of each result that is `reached`."""
        self.op, self.builder = back.op, back.builder
        self.flags = {name: flag for name, flag in wanted.items() if flag is not p.TRUE}
        self.upstream: dict[str, Tensor] = {}
        self.counts: dict[str, Tensor] = {}  # the path counts of results that are moved: reach.py
        self.bits = p.name(back.builder.unused("wanted_"), Kind.INT)
        for result in (result.tensor for result in self.op.results if result.name in reached):
            optional = not result.is_list and (result.optional or len(reached) > 1)
            grad = self.upstream[result.name] = _seed(back, result, "grad", optional)
            if result.name not in back.reach.moved:
                back.reach.note_whole(result, grad.when)
            elif back.reach.is_wanted(result):
                self.counts[result.name] = _seed(back.reach, result, "reached", optional)
        self.sizes = [total for total in self.op.totals if result_of_size(self.op, total.name)]
        self.sizes += [total for total in self.op.totals if results_of_sizes(self.op, total)]

    def backward(
        self,
        adjoint: Sequence[Statement],
        shares: Sequence[Tensor],
        residuals: Residuals | None,
        recomputing: Op | None = None,
    ) -> tuple[Op, OpCall]:
        """The backward op, and the call of it that autograd makes. `recomputing` is the same op
        without residuals, if this one has them."""
        op = self.op
        original = residuals.forward if residuals else op.program
        forward = [part for s in original for part in self._passed_in(self._sized(s))]
        live = live_part(forward, adjoint, residuals.can_keep if residuals else lambda _: False)
        kept = [entry for entry in live.program if isinstance(entry, Tensor)]
        tensors = {name: _own(tensor) for name, tensor in self.builder.tensors.items()}
        if residuals:
            residuals.kept = kept
            tensors |= {t.ref.name: residuals.passed_on(t, Role.ARGUMENT) for t in kept}
        tensors |= {share.ref.name: share for share in shares}
        by_name = {tensor.name: tensor for tensor in tensors.values()}
        typed = mapped(
            (*self._prologue(live.program, tensors), *adjoint),
            lambda e: e,
            lambda t: t if t.role is Role.ARGUMENT else seen_as(by_name[t.name], t),
        )

        entries = self._arguments(live.contents, recomputing)
        entries += [(_declared(tensor), Saved(tensor.name)) for tensor in kept]
        backward = Op(
            f"_backward__{op.name}",
            op.location,
            tuple(argument for argument, _ in entries),
            tuple(map(Result, shares)),
            typed,
            tensors,
            dict(self.builder.contents),
            op.lengths,
            doc=f"The gradients of {op.name}.",
            owner=op.name,
            draws=op.draws,
            recomputing=recomputing,
        )
        return backward, OpCall(backward.name, tuple(formula for _, formula in entries))

    def _prologue(
        self, forward: Sequence[Statement | Tensor], tensors: Mapping[str, Tensor]
    ) -> list[Statement]:
        """All that runs before the adjoints: the live part of the forward, and the checks of the
        arguments that the forward does not have."""
        program: list[Statement] = [
            Bind(flag.name, _bit(self.bits, place))
            for place, flag in enumerate(self.flags.values())
        ]
        for total in (total for total in self.sizes if total.count is None):
            size = p.name(total.name, Kind.INT)
            program.append(Check(ar.non_negative(size, f"{total.name} must not be negative")))
        for entry in forward:
            if isinstance(entry, Tensor):
                program += _expect(tensors[entry.ref.name], entry, must_come=True)
            else:
                program.append(entry)
        for result in (r.tensor for r in self.op.results if r.name in self.upstream):
            for seed in filter(None, (self.upstream[result.name], self.counts.get(result.name))):
                program += _expect(seed, result, must_come=False)
        return program

    def _arguments(
        self, contents: set[str], recomputing: Op | None
    ) -> list[tuple[Argument, Formula]]:
        """All but the residuals, each with what autograd passes for it."""
        # A second derivative runs `recomputing`, so an argument is hollow only if it is there too.
        hollow = {a.name for a in recomputing.args if a.hollow} if recomputing else None
        entries = [self._argument(arg, contents, hollow) for arg in self.op.args]
        for total in self.sizes:
            if total.count:
                entries.append((Argument(total.name, "SymInt[]"), p.name(total.name, Kind.INTS)))
            else:
                entries.append((Argument(total.name, "SymInt"), p.size_named(total.name)))
        entries += [(_declared(g), Upstream(name, g.optional)) for name, g in self.upstream.items()]
        for name, counts in self.counts.items():
            coming = (Upstream(name, True), Upstream(name, counts.optional))
            entries.append((_declared(counts), Apply("reached", coming)))
        if self.flags:
            bits = Apply("bits", tuple(map(Wanted, self.flags)))
            entries.append((Argument(self.bits.name, "int"), bits))
        return entries

    def _argument(
        self, arg: Argument, contents: set[str], hollow: set[str] | None
    ) -> tuple[Argument, Formula]:
        tensor, own = self.op.tensor(arg.name), replace(arg, default=None)
        if tensor is None:
            return own, p.name(arg.name, arg.kind)
        unread = tensor.ref.name not in contents if hollow is None else arg.name in hollow
        if unread and tensor.is_floating and not arg.hollow:
            return replace(own, hollow=True), Apply("hollow", (TypeOf(arg.name),))
        return own, tensor.whole

    def _passed_in(self, statement: Statement) -> list[Statement]:
        """Drops the wait for a size that the backward op gets as an argument. For a list of sizes,
        checks of that argument take its place."""
        if not isinstance(statement, Total) or statement not in self.sizes:
            return [statement]
        if (count := statement.count) is None:
            return []
        sizes, each = p.name(statement.name, Kind.INTS), p.index("entry_", count)
        length = p.test(p.EQ, p.measure(p.COUNT, sizes), count)
        entry = p.measure(p.ENTRY, sizes, each)
        return [
            Check(ar.check(length, f"{statement.name} must have ", count, " entries")),
            Check(ar.non_negative(entry, f"{statement.name} must not be negative"), each),
        ]

    def _sized(self, statement: Statement) -> Statement:
        """A size that the forward has found is passed in, so its step must find the same."""
        if not isinstance(statement, Step):
            return statement
        made = [tensor.ref for tensor in statement.outputs] + [statement.sink.defines]
        for total in (t for t in self.sizes if t.source in made and t.count is None):
            size, function = p.size_named(total.name), statement.functions["check_total"]
            words = ("the lengths add up to ", TOTAL, f", but {total.name} is ", size)
            (case,) = function.cases
            case = replace(case, checks=(*case.checks, ar.check(p.test(p.EQ, TOTAL, size), *words)))
            statement = statement.with_functions(check_total=replace(function, cases=(case,)))
        return statement


def _seed(back: Backward, result: Tensor, stem: str, optional: bool) -> Tensor:
    """Declares the argument that a result's shares start from."""
    seed = back.like(result, f"{stem}_{result.name}_", Role.ARGUMENT, p.TRUE)
    if optional:
        seed = back.builder.tensors[seed.ref.name] = replace(seed, when=p.test(p.GIVEN, seed.whole))
    back.shares[result.name] = [seed]
    return seed


def _bit(bits: Expr, place: int) -> Expr:
    shifted = p.measure(p.DIV, bits, p.const(1 << place)) if place else bits
    return p.test(p.EQ, p.measure(p.MOD, shifted, p.const(2)), p.ONE)


def _own(tensor: Tensor) -> Tensor:
    """What the forward writes is a temporary here, unless it is kept."""
    if tensor.role is Role.ARGUMENT or tensor.item_of:
        return tensor
    return replace(standalone(tensor), role=Role.TEMPORARY)


def _declared(tensor: Tensor) -> Argument:
    return Argument(tensor.name, tensor.schema_type)


def _expect(tensor: Tensor, model: Tensor, must_come: bool) -> list[Statement]:
    """Checks that an argument has the type of `model`, which the forward wrote. It may be present
    only if the model was, and with `must_come` it has to be then."""
    each, found = tensor.each if tensor.is_list else None, list[Statement]()

    def check(holds: Expr, what: str) -> Expr:
        return ar.check(holds, f"{tensor.name} does not have the {what} of {model.name}")

    present = tensor.present
    if tensor.optional:
        agrees = p.choice(present, model.when, p.negation(model.when) if must_come else p.TRUE)
        found.append(Check(check(agrees, "presence")))
    item = node(p.ITEM, Kind.TENSOR, tensor.whole, each) if each else tensor.whole
    if each:
        count = p.measure(p.COUNT, tensor.whole)
        found.append(Check(check(p.test(p.EQ, count, each.stop), "length")))
    like, checks = tensor.like and tensor.like.whole, []
    if like and tensor.like:
        like = node(p.ITEM, Kind.TENSOR, like, each) if each and tensor.like.is_list else like
        checks.append(check(node(p.SAME_DTYPE, Kind.BOOL, item, like, value=tensor.wide), "dtype"))
    else:
        found.append(CheckDType(tensor))

    def has(dim: Expr, size: Expr) -> Expr:
        return check(p.test(p.EQ, p.measure(p.SIZE, item, dim), size), "shape")

    rank, sizes = p.ONE if tensor.packed else tensor.rank, []
    for place, size in enumerate(tensor.extents):
        first = tensor.dims_before(place)
        if size.kind is Kind.INTS:
            entry = p.index("dimension_", p.measure(p.COUNT, size))
            sizes.append(for_all(entry, has(p.add(first, entry), p.measure(p.ENTRY, size, entry))))
        else:
            sizes.append(has(first, size))
    if tensor.trailing and like and tensor.like:
        dim = p.index("dimension_", p.sub(p.measure(p.DIM, like), tensor.like.rank))
        wanted = p.measure(p.SIZE, like, p.add(tensor.like.rank, dim))
        sizes.append(p.reduce(p.ALL, has(p.add(rank, dim), wanted), dim))
        rank = p.add(rank, dim.stop)
    checks += [check(p.test(p.EQ, p.measure(p.DIM, item), rank), "shape"), *sizes]
    found.append(Check(p.choice(present, p.both(*checks), p.TRUE), each))
    return [*found, Split(tensor)] if tensor.packed else found
