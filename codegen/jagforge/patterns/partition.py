"""`partition`: a stable sort of elements into a known number of buckets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from .. import dtypes
from ..diagnostics import Mistake
from ..frontend import access, declarations
from ..frontend import arithmetic as ar
from ..frontend.access import View
from ..frontend.expressions import expression
from ..frontend.scope import Draft, Scope
from ..ir import primitives as p
from ..ir.algebra import same
from ..ir.analysis import jointly
from ..ir.expr import INTEGERS, Expr, Kind, node
from ..ir.step import Call, Function, Launch, Move, Operand, Sink, Step, braces, value_key
from ..ir.tensor import Role, Tensor
from . import Pattern
from .elements import Elements
from .picks import RowGather

if TYPE_CHECKING:
    from ..derive.backward import Backward
    from ..frontend.step import StepReader
    from ..reference.steps import StepRun


@dataclass(frozen=True)
class Partition(Sink):
    """The levels are groups, segments and elements. `classify` gives only the `bucket`."""

    segments: Expr
    elements: Expr
    buckets: Expr
    segment_starts: (
        Tensor | None
    )  # a level that the YAML leaves out has one iteration, and no table
    element_starts: Tensor | None
    counts: Tensor | None
    destinations: Tensor | None
    chosen: Tensor | None
    copies: tuple[Move, ...]
    spare: Tensor | None = None  # takes the destinations for the adjoint, if nothing else does

    schedule, passes = "partition", "count, place"
    grouped = positioned = lists_writes = True
    tiled = ("classify", "compute")

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        own = filter(None, (self.counts, self.destinations, self.spare, self.chosen))
        return (*own, *(move.target for move in self.copies))

    @property
    def moves(self) -> tuple[Move, ...]:
        return self.copies

    def interpret(self, run: StepRun) -> None:
        run.afford(run.value(self.buckets))
        classify, iterations = run.function("classify"), list(run.iterations())
        buckets = [classify(*iteration)["bucket"] for iteration in iterations]
        computed = run.compute_all()
        order = sorted(range(len(buckets)), key=buckets.__getitem__)
        run.store([computed[element] for element in order])
        for target, source in run.moves:
            target.gather(source, order)
        run.assign(self.chosen, buckets)
        for destinations in (self.destinations, self.spare):
            run.assign(destinations, sorted(range(len(order)), key=order.__getitem__))
        if counts := run.buffer(self.counts):
            segments = run.value(self.segments)
            cells = Counter(b * segments + i[1] for b, i in zip(buckets, iterations, strict=True))
            counts.assign([cells[cell] for cell in range(counts.tensor.numel())])

    def launch(self, step: Step) -> Launch:
        group, segment, _ = step.levels
        tensors = (self.segment_starts, self.element_starts, self.counts)
        values = (
            *(tensor and tensor.whole for tensor in tensors),
            self._from_destinations(lambda tensor: tensor.whole),
            self.chosen and self.chosen.whole,
        )
        given = (value or Call("jf::Tensor", ()) for value in values)
        operands = braces(group.stop, self.segments, self.elements, self.buckets, *given)
        moves = braces(*(braces(m.target.rows(), m.source.rows()) for m in self.copies))
        return Launch(
            "jf::partition",
            (
                Operand("const jf::Partition&", "partition", operands),
                Operand("std::initializer_list<jf::Move>", "moves", moves),
            ),
            traits={
                "classify_needs_segment": any(
                    segment.name in expr.reads for expr in step.functions["classify"].exprs
                )
            },
        )

    def without(self, targets: Collection[Tensor]) -> Sink:
        return replace(self, copies=tuple(m for m in self.copies if m.target not in targets))

    def keeping(self, step: Step, op: Draft) -> list[Step]:
        targets = (*step.writes, *(move.target for move in self.copies))
        floating = p.either(*dict.fromkeys(t.when for t in targets if t.is_floating))
        lacking = p.negation(self.destinations.when) if self.destinations else p.TRUE
        if self.spare or p.FALSE in (floating, lacking):
            return [step]
        name, when = op.unused("destinations_"), jointly(step.when, floating, lacking)
        op.tensors[name] = Tensor(name, (dtypes.INT64,), (self.elements,), Role.TEMPORARY, when)
        return [replace(step, sink=replace(self, spare=op.tensors[name]))]

    def adjoint(self, step: Step, back: Backward) -> None:
        if moves := back.reversed_moves(self.copies):
            levels = (p.index("group_", p.ONE), p.index("element_", self.elements))
            functions = {"compute": Function.of(levels, row=self._place(back.draft, levels[1]))}
            for move in moves:
                gather = Step("", step.location, RowGather(move), levels, functions)
                back.add(replace(gather, when=move.target.when))
        if any(tensor.is_floating for tensor in step.writes):
            back.through_writes(self._place(back.draft, step.levels[-1]))

    def _from_destinations(self, read: Callable[[Tensor], Expr]) -> Expr | None:
        """Reads whichever tensor has them."""
        if self.destinations and self.spare:
            return p.choice(self.destinations.present, read(self.destinations), read(self.spare))
        return read(tensor) if (tensor := self.destinations or self.spare) else None

    def _place(self, op: Draft, element: Expr) -> Expr:
        """Where it went. The backward op gets that as an argument, so it is checked."""
        at = node(p.CHECKED, Kind.INT, element, p.TRUE)
        place = self._from_destinations(lambda tensor: access.load(op, View.generic(tensor), at))
        assert place is not None
        words = ("the destination of element ", element, " is ", place, ", but there are ")
        return ar.as_index(place, self.elements, *words, self.elements, " places")


def _read(step: StepReader) -> None:
    op, entry, nodes = step.op, step.entry, step.loop_nodes(3)
    step.levels += [p.index(name, p.ONE) for name in ("group_", "segment_")][: 3 - len(nodes)]
    sizes: list[Expr] = [p.ONE, step.loop(nodes[0]).stop]
    starts: list[Tensor | None] = [None, None]
    for loop in nodes[1:]:
        size, table = step.ragged_loop(loop, step.levels[-1])
        sizes.append(size)
        starts.append(table)
    segments, elements = sizes[-2:]

    buckets = declarations.extent(step.host, entry["buckets"], when=step.when)
    cells = op.passed(ar.exact(p.MUL, buckets, segments, "the number of counts"), when=step.when)
    counts = step.optional_result("counts_into", cells)
    destinations = step.optional_result("destination_into", elements)
    chosen = step.optional_result("bucket_into", elements)
    _check_fit(step, destinations, elements, "positions")
    _check_fit(step, chosen, buckets, "buckets")
    if counts and not _counts_fit(step, counts, starts[-1]):
        _check_fit(step, counts, ar.exact(p.ADD, elements, p.ONE, "the count"), "counts")

    def bucket(scope: Scope) -> dict[str, Expr]:
        value, text = expression(scope, entry["bucket"], *INTEGERS), entry.text("bucket")
        reason = ("there are ", buckets, " buckets")
        return {"bucket": access.index_into(op, value, text, buckets, *reason)}

    written = step.written_values(elements)
    compute = step.function(lambda scope: {**bucket(scope), **written(scope)})
    classify = step.function(bucket, checks=False)
    moves = step.moves("copy", elements)
    for move in moves:
        if not same(move.source.shape[0], elements):
            text = f"'{move.source.name}' does not have one row for each element"
            raise Mistake(entry["copy"].location, text)
    wanted = (counts, destinations, chosen)
    a, b, c = own = [tensor and _for_kernel(step, tensor) for tensor in wanted]
    sink = Partition(segments, elements, buckets, starts[-2], starts[-1], a, b, c, moves)
    step.add(sink, classify=classify, compute=compute)
    for wide, narrow in zip(own, wanted, strict=True):
        if wide and narrow and wide is not narrow:
            op.program.append(_narrowing(step, wide, narrow))


def _for_kernel(step: StepReader, target: Tensor) -> Tensor:
    """The kernels write int32 or int64. Any other dtype takes a temporary, and a copy."""
    if set(target.dtypes) <= {dtypes.INT32, dtypes.INT64}:
        return target
    name = step.op.unused(f"{target.name}_wide_")
    step.op.tensors[name] = Tensor(
        name, (dtypes.INT64,), (target.numel,), Role.TEMPORARY, target.when
    )
    return step.op.tensors[name]


def _narrowing(step: StepReader, wide: Tensor, target: Tensor) -> Step:
    levels = (p.index("entry_", target.numel),)
    value = access.stored(target, access.load(step.op, View.generic(wide), levels[0]))
    functions = {"compute": Function.of(levels, **{value_key(target): value})}
    title = f"{step.title}: {target.name} in its own dtype"
    return Step(title, step.location, Elements(), levels, functions, (target,), wide.present)


def _counts_fit(step: StepReader, counts: Tensor, starts: Tensor | None) -> bool:
    """No count passes its segment's length, so the dtype of the lengths is wide enough."""
    scans = (s for s in step.op.program if isinstance(s, Step) and starts in s.outputs)
    length = next((s.functions["compute"].value("length").stripped for s in scans), p.ZERO)
    return length.op is p.LOAD and length.args[0].stripped is counts.dtype_source.ref


def _check_fit(step: StepReader, target: Tensor | None, count: Expr, what: str) -> None:
    if target is not None and target.element_kind is Kind.INT:
        last = ar.exact(p.SUB, count, p.ONE, what)
        words = (f"the dtype of {target.name} is too narrow for {what} up to ", last)
        holds = access.fits(target, ar.extreme(p.MAX, last, p.ZERO, what))
        step.op.passed(ar.check(holds, *words), when=step.when)


_KEYS = ("bucket", "buckets", "counts_into", "write", "copy", "destination_into", "bucket_into")
PATTERNS = {"partition": Pattern(_read, _KEYS)}
