"""Holds a derived backward to a constant times the work of its forward.

The work of both is counted for a small call, and for calls in which one size or all have grown.
Their ratio must not grow with them. Writing a whole gradient, zeros included, is always allowed.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from random import Random

import torch

from jagforge.ir.expr import Kind
from jagforge.ir.graph import Op, Spec
from jagforge.passes import lowered
from jagforge.reference import Refusal, TooLarge, as_on_cuda, named_values
from jagforge.reference.gradients import gradients
from jagforge.reference.work import Meter
from jagforge.testing.calls import Arguments, changed, tensors_in
from jagforge.testing.compare import Mismatch
from jagforge.testing.large_calls import settable
from jagforge.testing.samples import Draw

from .gradients import widest_floats

_FEW_BAGS, _SMALL, _ONE_LARGE, _ALL_LARGE = 2, 4, 24, 12
_MOST_WORK = 30_000  # of a forward
_DRAWS, _REPAIRS = 2, 4
# A ratio is a fault if it has grown so much and is so high. At the last, counting stops.
_GROWTH, _HIGH, _ENOUGH = 1.8, 4, 32


@dataclass(frozen=True)
class Work:
    sizes: Mapping[str, int]
    forward: Meter
    backward: Meter
    largest: int  # the elements of an argument

    @property
    def ratio(self) -> float:
        """A condition may skip a loop in the forward that lies around it in the backward. So the
        loops that were skipped count for both passes, if that is better."""
        run = self.backward.work / max(self.forward.work, self.largest)
        return min(run, self.backward.with_skipped / max(self.forward.with_skipped, self.largest))

    def outgrows(self, smaller: Work) -> bool:
        return self.ratio > max(_HIGH, min(_GROWTH * smaller.ratio, _ENOUGH))

    def __str__(self) -> str:
        return f"{self.backward.work} for {self.forward.work} at {self.sizes}"


def hold_to_forward(spec: Spec, op: Op, seed: int) -> int:
    """Raises `Mismatch` if the backward outgrows the forward. Returns the number of comparisons."""
    if not any(other.owner == op.name for other in spec.ops.values()):
        return 0
    own = {o.name: lowered(o) for o in spec.ops.values() if op.name in (o.name, o.owner)}
    on_cuda = {name: as_on_cuda(graph) for name, graph in own.items()}
    devices = [own, on_cuda] if own != on_cuda else [own]
    return sum(_hold(replace(spec, ops={**spec.ops, **ops}), op, seed) for ops in devices)


def _hold(spec: Spec, op: Op, seed: int) -> int:
    names, count = settable(op), 0
    pairs = [pair for pair in _bags_and_rows(op) if set(pair) <= set(names)]
    few = {bags for bags, _ in pairs} - {rows for _, rows in pairs}

    def work(grown: Mapping[str, int], most: int = _MOST_WORK) -> Work | None:
        sizes = {name: grown.get(name, _FEW_BAGS if name in few else _SMALL) for name in names}
        for bags, rows in pairs * len(pairs):  # an empty bag may cost a backward a row of zeros
            sizes[rows] = max(sizes[rows], sizes[bags])
        return _work(spec, op, sizes, seed, most)

    if not (small := work({})):
        return 0
    together = {name: _ALL_LARGE for name in names if name not in few}
    for grown in (*({name: _ONE_LARGE} for name in names), together):
        count += bool(large := work(grown))
        if not large or not large.outgrows(small):
            continue
        # Conditions on a few random numbers can make a ratio jump once, but not twice.
        larger = work({name: 3 * size for name, size in grown.items()}, 27 * _MOST_WORK)
        if not larger or larger.outgrows(large):
            raise Mismatch(
                f"the backward of {op.name} outgrows its forward, in '{large.backward.busiest}': "
                f"it has the work {small}, but {large}"
            )
    return count


def _bags_and_rows(op: Op) -> Iterator[tuple[str, str]]:
    """The names in the number of some bags, each with those in the number of their rows."""
    for tensor in op.tensor_args:
        if (known := op.contents.get(tensor.name)) and known.limit:
            yield from product(sorted(tensor.numel.names), sorted(known.limit.names))


def _calls(op: Op, sizes: Mapping[str, int], seed: int) -> Iterator[tuple[Draw, Arguments]]:
    """With even bags. The seed decides the flags, and which optional arguments are given."""
    random = Random(seed)
    flags = {arg.name: random.random() < 0.7 for arg in op.args if arg.kind is Kind.BOOL}
    absent = {arg.name for arg in op.stated_args if arg.optional and random.random() < 0.2}
    for _ in range(_DRAWS):
        draw = Draw(op, Random(random.random()), _SMALL, flags | widest_floats(op), typical=True)
        draw.absent = absent
        draw.names.update(sizes)
        with suppress(IndexError, TooLarge):
            yield draw, draw.arguments()


def _work(spec: Spec, op: Op, sizes: Mapping[str, int], seed: int, most: int) -> Work | None:
    """None if no such call is valid, or if it is too large."""
    for draw, arguments in _calls(op, sizes, seed):
        for _ in range(_REPAIRS):
            try:
                return _counted(spec, spec.ops[op.name], sizes, arguments, most)
            except TooLarge:
                return None
            except Refusal as refusal:
                if not draw.repairs.mend(refusal):
                    break
                with suppress(IndexError, TooLarge):
                    arguments = draw.arguments()
    return None


def _counted(spec: Spec, op: Op, sizes: Mapping[str, int], arguments: Arguments, most: int) -> Work:
    forward = Meter(most)
    _, results = named_values(op, arguments, most, runner=forward)
    elements = (sum(map(torch.numel, tensors_in(value))) for value in arguments.values())
    largest = max(1, *elements)
    upstream = changed(results, lambda x: torch.ones_like(x) if x.is_floating_point() else None)
    backward = Meter(_ENOUGH * max(forward.with_skipped, largest))
    with suppress(TooLarge):
        gradients(spec, op, arguments, upstream, runner=backward)
    return Work(sizes, forward, backward, largest)
