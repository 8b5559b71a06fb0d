"""Tells which elements of a temporary get a gradient at all, so that the others pass none on.

Within one step, a value that no taken branch uses has no adjoint. Across steps its gradient is a
tensor, in which "none" and "zero" look alike, and zero times an infinite slope is NaN:

    t[i] = sqrt(dot(x[i], x[i]))
    out[i] = x[i] / t[i] if t[i] > 0 else 0.0      # a row of zeros must get 0

Testing the gradient for zero would not do: it would hide a true NaN, and lose the second derivative
wherever the first is zero. So such a tensor gets *path counts* beside its gradient: how many paths
reach each element. A step that reads it adds 1 where its read is live, and a step that moves it
runs its own adjoint on the counts. The step that wrote it then skips each element whose count is 0.

Counts are left out where they cannot matter: if only sums and copies lie between a tensor and the
arguments, or if a step reads all of it unconditionally.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from ..ir import access
from ..ir import primitives as p
from ..ir.analysis import can_speculate, implies, select, variables
from ..ir.builder import Builder
from ..ir.dependence import flows
from ..ir.expr import FLOATS, Expr, Kind, node, rewrite, walk
from ..ir.graph import Op
from ..ir.sinks import Nests, Store
from ..ir.step import Step
from ..ir.tensor import Tensor
from .adjoints import add_adjoint
from .backward import Backward
from .conditions import is_exact
from .reverse import LINEAR, Adjoint


class Reach(Backward):
    """A `Backward` whose shares are path counts. `reached` names the results with a gradient."""

    def __init__(
        self, op: Op, builder: Builder, wanted: Mapping[str, Expr], reached: Collection[str]
    ) -> None:
        super().__init__(op, builder, wanted)
        self.moved = {move.target.name for step in op.steps for move in step.sink.moves}
        self._counted: set[str] = set()
        self._whole: dict[str, list[Expr]] = {}  # when every element is reached, without counts
        always = {r.name for r in op.results if {r.name} == set(reached) and not r.tensor.optional}
        for step in op.steps:
            steep = _has_slopes(step)
            for target, source in ((op.tensors[a], op.tensors[b]) for a, b in flows(step)):
                computed = target.name not in self.moved
                matters = source.name in self._counted or (computed and steep)
                if matters and not (computed and target.name in always):
                    self._counted.add(target.name)

    def wanted(self, tensor: Tensor) -> Expr:
        return super().wanted(tensor) if tensor.name in self._counted else p.FALSE

    def note_whole(self, tensor: Tensor, when: Expr) -> None:
        """Every element of the tensor has a gradient if `when` holds."""
        self._whole.setdefault(tensor.name, []).append(when)

    def follow_moves(self) -> None:
        """Carries the counts back through the rows that the current step moves."""
        step = self.step
        if any(self.is_wanted(move.source) for move in step.sink.moves):
            add_adjoint(step.sink, step, self)

    def through(self, stores: Sequence[Store]) -> None:
        """Nothing to do: `Gradients.through` adds the counts in its own step, by `counts_for`."""

    def counts_for(
        self, tensor: Tensor, when: Expr, loads: list[tuple[Expr, Adjoint]]
    ) -> list[Store]:
        """What a step adds to the counts of a tensor, given its reads and when it has a share."""
        if not self.is_wanted(tensor):
            return []
        places = set() if tensor.name in self.moved else self._written_places(tensor)
        partial = []
        for load, adjoint in loads:
            if _canonical(load.args[1]) in places and all(map(_is_uniform, adjoint.live)):
                self.note_whole(tensor, p.both(when, *adjoint.live))
            else:
                partial.append((load, Adjoint(p.const(1, load.kind), adjoint.live, adjoint.live)))
        if not partial or self._is_whole(tensor, when):
            return []
        share = self.share(tensor, when)
        assert share is not None
        return self.adds(tensor, share, partial)

    def reached(self, tensor: Tensor, place: Expr, when: Expr, known: Expr) -> Expr:
        """Whether the element at `place` has a gradient. `when` is that of the whole gradient, and
        `known` holds in all of the step."""
        if not self.is_wanted(tensor) or self._is_whole(tensor, when):
            return p.TRUE
        whole, counts = p.either(*self._whole.get(tensor.name, ())), self.gradient(tensor)
        if counts is None:
            return whole
        count = access.element(self.builder, counts, place)
        has_path = p.test(p.NE, count, p.const(0, count.kind))
        if not implies(known, counts.when):
            has_path = select(counts.present, has_path, p.FALSE)
        return select(whole, p.TRUE, has_path)

    def _is_whole(self, tensor: Tensor, when: Expr) -> bool:
        return any(c is p.TRUE or implies(when, c) for c in self._whole.get(tensor.name, ()))

    def _written_places(self, tensor: Tensor) -> set[Expr]:
        """A read at such a place, in all iterations of its loops, covers all that was written."""
        everywhere = [p.index(f"{at}_", size) for at, size in enumerate(tensor.shape)]
        stores = (
            s for step in self.op.steps if isinstance(step.sink, Nests) for s in step.sink.stores
        )
        own = [store.place for store in stores if store.target.name == tensor.name]
        places = {_canonical(p.at(everywhere, tensor.shape))}
        return places | {_canonical(own[0])} if len(own) == 1 else places


def _has_slopes(step: Step) -> bool:
    """Whether its adjoint multiplies a gradient by anything that may be infinite or NaN."""

    def is_steep(expr: Expr) -> bool:
        scales = expr.op is p.MUL and any(
            arg.op is p.CONST and abs(arg.value) < float("inf") for arg in expr.args
        )
        passes_on = expr.op.transparent or expr.op in (*LINEAR, p.LOAD, p.REDUCE)
        return expr.kind in FLOATS and bool(expr.operands) and not (passes_on or scales)

    return any(map(is_steep, walk(*step.body, *(value for _, value in step.sink.computed))))


def _is_uniform(test: Expr) -> bool:
    return is_exact(test) and can_speculate(test) and not (variables(test) or test.has_loop)


def _canonical(place: Expr) -> Expr:
    """Equal for places that differ only in the names of their loop variables."""
    numbers = {var.name: f"{at}_" for at, var in enumerate(variables(place.plain))}

    def renamed(expr: Expr) -> Expr:
        if expr.op in p.LOOP_VARIABLES and expr.name in numbers:
            return node(p.INDEX, Kind.INT, *expr.args, value=numbers[expr.name])
        return expr

    return rewrite(place.plain, renamed)
