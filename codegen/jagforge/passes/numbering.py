"""Gives the iterations of any nest of loops distinct numbers, which can index a temporary."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..ir import access
from ..ir import arithmetic as ar
from ..ir import primitives as p
from ..ir.access import View
from ..ir.builder import Builder
from ..ir.common_steps import new_starts, scan_lengths, summing_within
from ..ir.expr import Expr, Kind
from ..ir.graph import Total
from ..ir.loops import extents_of
from ..ir.sinks import Store, Stores
from ..ir.step import Step
from ..ir.tensor import Tensor


@dataclass
class Preparation:
    """Adds steps and temporaries for the sake of `step`. They are there only if `when` holds."""

    builder: Builder
    step: Step
    when: Expr

    def temporary(self, stem: str, size: Expr, kind: Kind = Kind.INT) -> Tensor:
        return self.builder.temporary(stem, size, self.when, kind)

    def add(self, title: str, step: Step) -> None:
        title = f"{self.step.title}: {title}"
        self.builder.program.append(replace(step, title=title, when=self.when))

    def stores(self, title: str, *stores: Store) -> None:
        self.add(title, replace(self.step, sink=Stores(stores), levels=()))

    def load(self, tensor: Tensor, at: Expr) -> Expr:
        return access.load(self.builder, View(tensor.ref, tensor), at)

    def scan(self, lengths: Tensor, total: Expr, *, is_known: bool) -> Tensor:
        """`total` bounds the sum. If it is not known yet, it is the name that the sum will get."""
        entry = p.index("entry_", lengths.shape[0])
        builder, value = self.builder, self.load(lengths, entry)
        starts = new_starts(builder, builder.unused("starts_"), entry.stop, self.when, total)
        length = p.assume(value, p.test(p.GE, value, p.ZERO))
        location = self.step.location
        step = scan_lengths(builder, "", location, starts, entry, length, "the iterations")
        self.add("where each group starts", summing_within(step, total) if is_known else step)
        return starts

    def numbered(self, levels: tuple[Expr, ...]) -> tuple[Expr, Expr]:
        """A distinct number for each iteration, rising in their order, and a bound on those
        numbers. If the host cannot tell how long the loops are, this adds steps that count them."""
        if (sizes := extents_of(levels)) is not None:
            volume = ar.volume([*sizes.values()], "the number of iterations")
            count = self.builder.passed(volume, when=self.when)
            return p.at(sizes or [p.ZERO], sizes.values() or [p.ONE]), count
        outer, count = self.numbered(levels[:-1])
        var, lengths = levels[-1], self.temporary("iterations_", count)
        length = ar.choose(p.test(p.LT, *var.args), p.sub(var.stop, var.start), p.ZERO)
        self.stores("count its iterations", Store(lengths, levels[:-1], outer, length))
        total = p.size_named(self.builder.unused("iteration_count_"))
        starts = self.scan(lengths, total, is_known=False)
        self.builder.program.append(Total(total.name, starts.ref, p.ZERO, p.negation(self.when)))
        number = p.add(self.load(starts, outer), p.position(var))
        return p.assume(number, p.test(p.BELOW, number, total)), total
