"""CUDA's kernels for a step with products. Their headers are in templates/cuda/products/.

code      the op's own expressions, as code on numbers
keys      which pairs are live
operands  how the operands of products get into shared memory
blocks    what a warp does with one block of keys
tile      the order of a tile's work
launch    which tile a block has, and the loops that it runs itself
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ....ir.expr import Expr, Kind
from ....ir.graph import Op
from ....ir.step import Step
from ....ir.tensor import Tensor
from ....products import values as v
from ....products.launches import Launch, Launches, launches_of
from ...lower import Lowering
from ...names import Labels, Names
from ...rows import Kernel, Pass, drop_unused, through, widen_sums
from ...statements import Block, local
from ...targets import CUDA_TILES
from ...tile_code import plan_for, root_of
from .code import Code, Need, Room
from .launch import LaunchWriter
from .operands import operands_of

PASSES: tuple[Pass, ...] = (widen_sums, drop_unused)


@dataclass(frozen=True)
class Written:
    """One launch. The host evaluates `work`, the fields of a tiles::Work."""

    launch: Launch
    kernel: Kernel  # before any pass
    bag: Block
    needs: list[Need]
    work: dict[str, Expr]

    @property
    def stages(self) -> Iterator[tuple[str, Kernel]]:
        return through(self.kernel, PASSES)


@dataclass(frozen=True)
class Tiled:
    op: Op  # with the temporaries between its launches
    names: Names
    parts: Launches
    launches: list[Written]
    operands: list[Tensor]
    scattered: dict[Tensor, Expr]  # the targets of sums at any places, each with its sums' name


def tiled(op: Op, step: Step) -> Tiled:
    plan, root = plan_for(step), root_of(op, step)
    parts, operands = launches_of(plan), operands_of(op, plan)
    op = replace(op, tensors={**op.tensors, **{own.name: own for own in parts.temporaries}})
    host_names = root.reads | {own.name for own in parts.temporaries}
    names = Names(sorted(host_names))
    sources = {
        own.dtype_source for own in operands if own.always_there and own.dtype_source.always_there
    }
    typed = (name for name, t in op.tensors.items() if t in operands or t.dtype_source in sources)
    room = Room(host_names, frozenset(typed))
    adds = (own.target for own in plan.scattered if not isinstance(own, v.KeySum))
    sums = {own: local(names.fresh(f"{own.name}_totals"), Kind.OPAQUE) for own in adds}
    written = []
    for launch in parts.each:
        lowering = Lowering(CUDA_TILES, names.copy(), Labels())
        code = Code(lowering, op.tensors, room=replace(room, prepared={}, needs=[]))
        writer = LaunchWriter(launch)
        for_bag = code.inner()
        writer.run(code, sums)
        bag = writer.bag(for_bag)
        body, prepared = tuple(code.out), code.room.prepared
        kernel = Kernel(op, root, CUDA_TILES, lowering.names, body, prepared, 0)
        written.append(Written(launch, kernel, bag, code.room.needs, writer.work()))
    return Tiled(op, names, parts, written, operands, sums)
