"""What has been computed at one point of a kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field, replace

from ..ir import primitives as p
from ..ir.analysis import untested
from ..ir.expr import FLOATS, Expr, Kind, node, substitute
from .targets import is_function


class FreeVariables:
    """The loop variables that an expression depends on, with those that their ranges need."""

    def __init__(self) -> None:
        self._found: dict[Expr, frozenset[Expr]] = {}

    def __call__(self, expr: Expr) -> frozenset[Expr]:
        if expr not in self._found:
            if expr.op in p.LOOP_VARIABLES:
                found = frozenset([expr]).union(*map(self, expr.args))
            else:
                found = frozenset().union(*map(self, expr.operands)) - set(expr.bound)
            self._found[expr] = found
        return self._found[expr]


def preparation(expr: Expr) -> tuple[int, Expr] | None:
    """Which operand of a division or a search can be prepared for many, and its prepared form."""
    if expr.op is p.SEARCH:
        return 0, node(p.SEARCHER, Kind.SEARCHER, expr.args[0])
    if expr.op in (p.DIV, p.MOD, p.MULDIV) and expr.args[-1].op is not p.CONST:
        divider = node(p.DIVIDER, Kind.DIVIDER, expr.args[-1])
        return (len(expr.args) - 1, divider) if all(arg.low >= 0 for arg in expr.args) else None
    return None


@dataclass(frozen=True)
class Table:
    """What gives the value of an expression for any index in the range of `var`."""

    name: Expr
    var: Expr


@dataclass
class Scope:
    """Maps expressions of the graph to what stands for them in statements.

    A value that is placed ahead of its use is computed only if it will be needed. So its name is
    right wherever the program would compute the value, and may be zero elsewhere.
    """

    free: FreeVariables = field(default_factory=FreeVariables)
    placed: dict[Expr, Expr] = field(default_factory=dict)  # loop variables too
    tables: dict[Expr, Table] = field(default_factory=dict)
    memos: dict[Expr, Table] = field(default_factory=dict)  # functions, run when they are called
    lowered: dict[Expr, Expr] = field(default_factory=dict)  # what was met where it is used
    uses: Counter[Expr] = field(default_factory=Counter)
    partial: frozenset[Expr] = frozenset()  # placed, no floats, and not always computed
    loops: tuple[Expr, ...] = ()  # the variables of those around this point, outermost first
    outer: Expr | None = None  # the variable of the step's outermost loop, which is not empty
    claim: tuple[Expr, Expr] | None = None  # the part of its range that the thread has taken

    def inner(self) -> Scope:
        """For a nested block, whose names are gone after it."""
        scope = copy(self)
        scope.placed, scope.lowered = {**self.placed}, {**self.lowered}
        scope.tables, scope.memos = {**self.tables}, {**self.memos}
        return scope

    def counting(self, *roots: Expr) -> Scope:
        """With the uses of each value in the code that is to be written here."""
        nodes = {expr for root in roots for expr in self.remaining(root)}
        uses = Counter([*roots, *(operand for expr in nodes for operand in expr.operands)])
        return replace(self.inner(), uses=uses)

    def assuming(self, condition: Expr) -> Scope:
        scope = self.inner()
        scope.lowered |= dict.fromkeys((condition, *p.conjuncts(condition)), p.TRUE)
        return scope

    def entering(self, var: Expr, counter: Expr) -> Scope:
        """For the body of a loop. An outer loop over the same variable is hidden there, and so is
        each value that was computed from it."""

        def visible(values: dict[Expr, Expr]) -> dict[Expr, Expr]:
            return {expr: known for expr, known in values.items() if var not in self.free(expr)}

        def usable(tables: dict[Expr, Table]) -> dict[Expr, Table]:
            return {e: t for e, t in tables.items() if t.var is var or var not in self.free(e)}

        scope = replace(self, loops=(*self.loops, var))
        scope.placed, scope.lowered = visible(self.placed) | {var: counter}, visible(self.lowered)
        scope.tables, scope.memos = usable(self.tables), usable(self.memos)
        return scope

    def unshadowed(self, root: Expr, var: Expr) -> Expr:
        """With another variable for each loop over `var` that is still to be run."""
        done: dict[Expr, Expr] = {}

        def visit(expr: Expr) -> Expr:
            if not expr.has_loop or self.knows(expr):
                return expr
            if expr not in done:
                args = list(expr.args)
                if var in expr.bound:
                    twin = node(var.op, var.kind, *var.args, value=f"{var.name}_inner_")
                    args[-1] = twin
                    body = -1 - expr.op.binds
                    args[body] = substitute(args[body], {var.name: twin})
                done[expr] = expr.with_args(map(visit, args))
            return done[expr]

        return visit(root)

    @property
    def counters(self) -> dict[Expr, Expr]:
        """Of the loops around this point that no inner one hides, by their variables."""
        return {var: self.placed[var] for var in self.loops if var in self.placed}

    def counters_of(self, *exprs: Expr) -> list[Expr]:
        """Those that some expressions of the graph change with."""
        reads = frozenset().union(*(expr.reads for expr in exprs))
        return [counter for var, counter in self.counters.items() if var.name in reads]

    def knows(self, expr: Expr) -> bool:
        return expr in self.placed or expr in self.tables

    def operands(self, expr: Expr) -> list[Expr]:
        """With the prepared form of one, if that is at hand."""
        operands, prepared = list(expr.operands), preparation(expr)
        if prepared and prepared[1] in self.placed:
            operands[prepared[0]] = prepared[1]
        return operands

    def remaining(self, root: Expr, known: Iterable[Expr] = ()) -> Iterator[Expr]:
        """The nodes that are still to be computed, other than those in `known`."""
        seen, pending = set(known), [root]
        while pending:
            expr = pending.pop()
            if expr not in seen and not self.knows(expr):
                seen.add(expr)
                yield expr
                pending += expr.operands

    def has_loop(self, expr: Expr) -> bool:
        return expr.has_loop and any(part.op.binds for part in self.remaining(expr))

    def has_function(self, expr: Expr) -> bool:
        return any(map(is_function, self.remaining(expr)))

    def is_safe(self, root: Expr) -> bool:
        """Whether it can be computed where the program would not. No float leads to a fault."""
        optionals, seen, pending = False, set(), [root]
        while pending:
            expr = pending.pop()
            if expr in seen or (self.knows(expr) and expr.kind in FLOATS):
                continue
            if expr.op.anchored or expr in self.partial:
                return False
            optionals |= expr.op is p.UNWRAP
            seen.add(expr)
            pending += expr.args if expr.op is p.INDEX and not self.knows(expr) else expr.operands
        return not (optionals and untested(root))
