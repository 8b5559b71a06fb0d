"""Chooses what a scope computes before its body, and what one loop keeps for the next."""

from __future__ import annotations

from collections import Counter
from functools import cache

from ...ir import primitives as p
from ...ir.expr import FLOATS, SCALARS, Expr, walk
from ..rows import tree
from ..rows.scope import Scope
from .loops import Loops, is_index_loop

_MOST_MEMOS = 4  # each takes 8 KB of a block's shared memory


def place(root: Expr, scope: Scope) -> list[Expr]:
    """In the order to compute them: every loop that has its variables here, and the numbers and
    costly rows that an inner loop would compute again. So no loop runs inside one along a row,
    except to compute that row."""
    order: dict[Expr, None] = {}
    wanted: set[Expr] = set()

    def is_ready(expr: Expr) -> bool:
        return all(var in scope.values or var is expr.column for var in scope.free(expr))

    @cache
    def is_costly_row(expr: Expr) -> bool:
        computed = expr.column and not (expr.op.binds or scope.knows(expr))
        return bool(computed) and (tree.is_function(expr) or any(map(is_costly_row, expr.operands)))

    def visit(expr: Expr) -> None:
        if expr in order or scope.knows(expr):
            return
        for operand in expr.operands if expr.op is not p.FOLD else ():
            visit(operand)
            repeats = is_index_loop(expr) or not is_ready(expr)
            if operand.column:
                is_wanted = repeats and is_ready(operand) and is_costly_row(operand)
            else:
                is_wanted = repeats or bool(expr.column or expr.op.binds)
            wanted.update([operand] * is_wanted)
        order[expr] = None

    visit(root)
    values = (e for e in order if e.kind in SCALARS and e.op not in tree.STRUCTURE)
    return [
        e for e in values if (e.op.binds or e in wanted) and not tree.is_trivial(e) and is_ready(e)
    ]


def whole_rows(root: Expr) -> set[Expr]:
    """What a loop along a row must compute for itself, even inside another over that width: the
    parts of a reduction along it, and of a condition, from which a guard may make one."""
    nodes = list(walk(root))
    terms = (e.args[0] for e in nodes if e.op is p.REDUCE and e.args[1].op is p.COLUMN)
    return set(walk(*terms, *(e.args[0] for e in nodes if e.op.lazy and e.args[0].column)))


def memos(loops: Loops) -> list[Expr]:
    """The reductions to a number that several shared loops have, or each chunk of a row."""
    passes: Counter[Expr] = Counter()
    for loop in loops.shared:
        term, var = loop.args
        for part in walk(term):
            is_number = part.op is p.REDUCE and part.kind in FLOATS and not part.column
            if is_number and loops.indices(part) - set(loops.outer) == {var}:
                passes[part] += 2 if loop.column else 1
    return [part for part, count in passes.most_common(_MOST_MEMOS) if count > 1]
