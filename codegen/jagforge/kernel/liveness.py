"""When a value that has been moved out of its loops and conditions is needed.

In `sum(t[k] * x[i] for i in bag if x[i] > 0)`, `t[k]` can be read ahead of the loop. But `k` was
checked only if some iteration uses it, so the read needs the guard `any(x[i] > 0 for i in bag)`.
That comes from the paths from the root down to the value: the conditions along a path must all
hold, and those inside a loop must hold in some iteration.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache

from ..ir import primitives as p
from ..ir.analysis import arms, for_any, is_not_empty, without
from ..ir.expr import Expr, Kind, node
from .scope import Scope
from .tree import EACH

Path = tuple[Expr, ...]  # the conditions that lead to a value. Each may rely on those before it.


def _shortest(paths: Iterable[Path]) -> list[Path]:
    """Without the paths that are only taken when another is."""
    kept: list[Path] = []
    for path in sorted(dict.fromkeys(tuple(dict.fromkeys(path)) for path in paths), key=len):
        if not any(set(other) <= set(path) for other in kept):
            kept.append(path)
    return kept


class _Paths:
    """The ways from a root to `target`, or to its entry for one value of `var`.

    Of the entry's own loop, the variable is renamed on the way out, so that another loop over the
    same range around it cannot capture it. Only conditions that pass `counts` are followed.
    """

    def __init__(
        self, scope: Scope, target: Expr, var: Expr | None, counts: Callable[[Expr], bool] | None
    ) -> None:
        self.scope, self.target, self.var, self.counts = scope, target, var, counts
        self.done: dict[tuple[Expr, bool], list[Path]] = {}

    def renamed(self, path: Path) -> Path:
        """With `var` and its twin exchanged, so that doing it again undoes it."""
        if self.var is None:
            return path
        twin = node(self.var.op, self.var.kind, *self.var.args, value=f"{self.var.name}_other_")
        swap = {self.var: twin, twin: self.var}
        names = {var.name for var in swap}

        @cache
        def visit(expr: Expr) -> Expr:
            if expr.names.isdisjoint(names):  # a loop that has been placed must stay the same node
                return expr
            return swap.get(expr) or expr.with_args(map(visit, expr.args))

        return tuple(map(visit, path))

    def below(self, expr: Expr, inside: bool) -> list[Path]:
        """`inside` is whether the paths are to stay within the nearest loop over `var`."""
        if expr is self.target:
            return [()] if inside else []
        if self.scope.knows(expr):
            return []
        if (expr, inside) not in self.done:
            self.done[expr, inside] = _shortest(self._through(expr, inside))
        return self.done[expr, inside]

    def _through(self, expr: Expr, inside: bool) -> list[Path]:
        if expr.op is p.FOLD:  # nothing is moved out of one
            return []
        if expr.op.lazy:
            return self.below(expr.args[0], inside) + self._arms(expr, inside)
        if expr.op not in (p.REDUCE, EACH):
            return [path for operand in expr.operands for path in self.below(operand, inside)]
        body, var = expr.args
        found = [path for end in var.args for path in self.below(end, inside)]
        if var is self.var and inside:
            return found
        if var is self.var:
            found += map(self.renamed, self.below(body, True))
        return found + [self._out_of(var, path) for path in self.below(body, inside)]

    def _arms(self, expr: Expr, inside: bool) -> list[Path]:
        condition = expr.args[0]
        taken = {outcome: self.below(arm, inside) for arm, outcome in arms(expr)}
        if self.counts and not self.counts(condition):
            return [path for paths in taken.values() for path in paths]
        return [
            path if path in taken.get(not outcome, ()) else (*p.conjuncts(test), *path)
            for outcome, paths in taken.items()
            for test in [condition if outcome else p.negation(condition)]
            for path in paths
        ]

    def _out_of(self, var: Expr, path: Path) -> Path:
        varying = [at for at, condition in enumerate(path) if var in self.scope.free(condition)]
        if varying:
            rest = varying[-1] + 1
            test = for_any(var, p.both(*path[:rest]))
            if test.op is p.REDUCE:  # so that it is none of the program's: see stays_in_place()
                test = test.with_args((p.test(p.AND, test.args[0], p.TRUE), var))
            return (*p.conjuncts(test), *path[rest:])
        # The checks of a row have been run even if it has no column.
        never_empty = var.op is p.COLUMN or var is self.scope.outer or var.start.high < var.stop.low
        return path if self.counts or never_empty else (is_not_empty(var), *path)


def _condition(paths: _Paths, root: Expr) -> Expr:
    found = _shortest(map(paths.renamed, paths.below(root, paths.var is None)))
    tests = [p.both(*path) for path in found]
    # If a test would evaluate the target, another holds already: the one that leads into that test.
    late = [
        test for test in tests if paths.var is None and paths.target in paths.scope.remaining(test)
    ]
    early = (test for test in tests if test not in late)
    return p.either(*early, *(without(test, paths.target, paths.scope.knows) for test in late))


def stays_in_place(expr: Expr, guard: Expr) -> bool:
    """A bool is not computed early under a guard. The guards here make tests of their own, such as
    that a loop is not empty, and one that is the same expression would find it not computed."""
    return expr.kind is Kind.BOOL and guard is not p.TRUE and not (expr.op.binds or expr.column)


def needed(root: Expr, target: Expr, var: Expr | None, scope: Scope) -> Expr:
    """Holds exactly if evaluating `root` evaluates `target`: with `var`, for that value of it."""
    return _condition(_Paths(scope, target, var, None), root)


def useful(root: Expr, target: Expr, var: Expr | None, scope: Scope, by_entry: bool) -> Expr:
    """Holds at least when it is needed, and is cheap to tell. Only `by_entry` does it use `var`."""

    def counts(condition: Expr) -> bool:
        unknown = scope.free(condition) - scope.placed.keys() - {var if by_entry else None}
        hidden = not by_entry and var in scope.free(condition)
        return not (unknown or hidden or scope.has_loop(condition)) and scope.is_safe(condition)

    return _condition(_Paths(scope, target, var, counts), root)
