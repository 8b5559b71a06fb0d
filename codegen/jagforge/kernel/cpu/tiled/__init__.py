"""The CPU's kernel for a step with products. Its headers are in templates/cpu/products/.

code    the op's own expressions, as code on numbers and rows
keys    which pairs are live
blocks  what a tile does with one block of keys
tile    the order of a tile's work
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from ....ir import primitives as p
from ....ir.expr import Expr, Kind
from ....ir.graph import Op
from ....ir.step import Step
from ....products import values as v
from ....products.plan import Plan
from ...lower import Lowering
from ...names import Labels, Names
from ...rows import Kernel, Pass, drop_unused, through, widen_sums
from ...statements import Define, Intrinsic, Loop, LoopKind, call, intrinsic, local
from ...targets import CPU
from ...tile_code import TILE, braced, member, plan_for, root_of
from ..sums import sum_in_pieces
from ..threads import BEGIN, END, WORKER
from ..vectorize import use_vector_functions, vectorize
from .code import Code, key_variable
from .tile import plain_loops, write_tile

PASSES: tuple[Pass, ...] = (sum_in_pieces, vectorize, widen_sums, use_vector_functions, drop_unused)


def groups_in(plan: Plan) -> Expr:
    sizes = [
        p.measure(p.MAX, var.stop, p.ZERO) if var.stop.low < 0 else var.stop for var in plan.outer
    ]
    return reduce(p.mul, sizes or [p.ONE])


def stages(op: Op, step: Step) -> Iterator[tuple[str, Kernel]]:
    plan, root = plan_for(step), root_of(op, step)
    names = Names(sorted(root.reads))
    sums = {
        own: local(names.fresh(f"{own.target.name}_totals"), Kind.OPAQUE) for own in plan.scattered
    }
    code = Code(Lowering(CPU, names, Labels()), op.tensors)
    number = code.name("group", Kind.INT)
    _write_group(code, plan, number, sums)
    claimed = (Loop(number, BEGIN, END, tuple(code.out), LoopKind.THREADS),)
    ends = (("i64", BEGIN), ("i64", END))
    body = (Intrinsic(intrinsic("simd::for_claims"), (WORKER,), ends, claimed),)
    prepared = {own.target.ref: name for own, name in sums.items()}
    return through(Kernel(op, root, CPU, names, body, prepared, code.lowering.tables), PASSES)


def _write_group(code: Code, plan: Plan, number: Expr, scattered: dict[v.Output, Expr]) -> None:
    for var in reversed(plan.outer):
        size, is_last = code.value(var.stop), var is plan.outer[0]
        code.variables[var.name] = _named(
            code, var, number if is_last else p.measure(p.MOD, number, size)
        )
        number = p.measure(p.DIV, number, size)
    shape = map(p.const, (plan.queries_in_a_tile, len(plan.middle), bool(plan.inner)))
    form = "tiles::Group<real>(worker, {0}, simd::kMultiplier, {1}, {2}, {3})"
    made = intrinsic(form, code.slots(5), *shape)
    code.out.append(Define(group := code.name("tiles"), made, mutable=True))
    for output in plan.key_sums:
        box = (
            braced(*_extent(code, plan, var), code.value(size)) for var, size in plan.box(output)
        )
        args = (code.slots(3), intrinsic("operands.{0}", output.target.ref), braced(*box))
        code.handles[output] = code.define(
            f"{output.target.name}_sums", member(group, "sums", *args)
        )
    with plain_loops(code, plan.middle) as inner:
        item = braced(*(inner.variables[var.name] for var in plan.middle))
        inner.out.append(call(group, "add", *map(inner.value, plan.query.args), item))

    tile = code.inner()
    for at, var in enumerate(plan.middle):
        tile.variables[var.name] = _named(tile, var, intrinsic(f"tile.item[{at}]", kind=Kind.INT))
    first, last = (intrinsic(f"tile.{end}", kind=Kind.INT) for end in ("first", "last"))
    tile.variables |= {
        plan.query.name: p.index(plan.query.name, last, first),
        v.KEY: key_variable(),
    }
    write_tile(tile, plan, scattered)
    parameters = (("jf::Worker&", WORKER), ("const tiles::Tile<real>&", TILE))
    code.out.append(
        replace(call(group, "run"), parameters=parameters, body=tuple(tile.out), threads=True)
    )


def _named(code: Code, var: Expr, value: Expr) -> Expr:
    name = local(code.lowering.names.fresh(var.name), Kind.INT, span=(var.low, var.high))
    code.out.append(Define(name, value))
    return name


def _extent(code: Code, plan: Plan, var: Expr) -> tuple[Expr, Expr]:
    if var in plan.outer:
        return code.variables[var.name], p.add(code.variables[var.name], 1)
    return code.value(var.start), code.value(var.stop)
