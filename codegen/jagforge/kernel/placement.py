"""Decides where each value is computed: the one place where work moves out of loops.

A value goes to the outermost scope that has its variables. One that also needs the variable of a
single inner loop may be kept for all of that range, as a table. A table over a column is a row. In

    top: max(score(i) for i in bag)
    out[b]: sum(exp(score(i) - top) * values[i] for i in bag)

the scope of `b` computes a table of the scores, then `top`, then the row of sums.

Moving a value takes it away from the conditions that protected it. So each placement has a guard,
which tells whether the value will be needed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Set
from dataclasses import dataclass

from ..ir import primitives as p
from ..ir.analysis import all_given, untested
from ..ir.expr import FLOATS, SCALARS, Expr, Kind, walk
from ..ir.loops import length_of_piece
from .liveness import needed, stays_in_place, useful
from .scope import Scope, preparation
from .targets import FUNCTION_COST, MANY_TIMES, Target, is_function
from .tree import STRUCTURE, block, is_along_row

_ARITHMETIC = (p.ADD, p.SUB, p.MUL, p.QUOTIENT)
_ROW_ARITHMETIC = (*_ARITHMETIC, p.NEGATE, p.SELECT)


@dataclass(frozen=True)
class Placement:
    """`expr` is computed if `guard` holds: once, or for each index in the range of `var`."""

    expr: Expr
    guard: Expr = p.TRUE
    var: Expr | None = None
    memoized: bool = False  # for an index only when that is first asked for


def is_trivial(expr: Expr) -> bool:
    if expr.op.transparent or expr.op in (p.CONVERT, p.GIVEN, p.NOT):
        return not expr.anchored and is_trivial(expr.args[0])
    return expr.op.variable or not expr.operands


def can_be_named(expr: Expr) -> bool:
    """The position of a column is not: vectors are loaded from where their row starts."""
    is_position = expr.column and expr.kind is Kind.INT
    return expr.kind in SCALARS and not (is_position or expr.op in STRUCTURE or is_trivial(expr))


def is_worth_a_name(expr: Expr, uses: int) -> bool:
    return uses > 1 and (expr.op.costly or expr.weight > 3)


def invariants(roots: Iterable[Expr], varying: Set[str], given: Set[str]) -> list[Placement]:
    """For code with checks: the largest parts that depend on no `varying` name and cannot fail.

    Only what is safe anywhere moves, so the code reads the same memory and reports the same errors.
    The optional arguments that are `given` are known to be present.
    """
    found: dict[Expr, None] = {}
    seen: set[tuple[Expr, bool]] = set()

    def visit(expr: Expr, may_move: bool = True) -> None:
        if (expr, may_move) in seen:
            return
        seen.add((expr, may_move))
        prepared = preparation(expr)
        if may_move and is_invariant(expr, varying) and _pays_to_hoist(expr.stripped):
            found[expr] = None
        elif expr.op.anchored:  # its body has a value only once its condition has held
            tests = expr.operands[1:2]
            visit(expr.args[0], may_move=expr.args[0] in walk(*tests))
            for test in tests:
                visit(test)
        elif expr.op is not p.POSITION:  # which the kernel passes
            for at, operand in enumerate(expr.operands):
                if prepared and at == prepared[0] and is_invariant(operand, varying):
                    found[prepared[1]] = None
                else:
                    visit(operand)

    for root in roots:
        visit(root)
    return [Placement(expr, present(expr, given)) for expr in sorted(found, key=lambda e: e.depth)]


def is_invariant(expr: Expr, varying: Set[str]) -> bool:
    return not (expr.anchored or expr.has_loop) and expr.names.isdisjoint(varying)


def present(expr: Expr, given: Set[str]) -> Expr:
    """That the optional arguments are there which it reads with no test of its own."""
    return all_given(optional for optional in untested(expr) if optional.name not in given)


def _pays_to_hoist(expr: Expr) -> bool:
    """One operation on names does not: on CUDA, having any hoisted value costs a barrier."""
    is_compound = any(operand.stripped.operands for operand in expr.operands)
    return expr.kind is not Kind.TENSORS and (expr.op.costly or expr.op is p.ITEM or is_compound)


def placements(
    root: Expr,
    scope: Scope,
    target: Target,
    labels: Container[Expr],
    untabled: Expr | None,
    whole: Expr | None = None,
    is_guard: bool = False,
) -> Iterator[Placement]:
    """For code without checks: what `scope` computes of `root`, each after its operands.

    The caller adds each to the scope before it asks for the next, whose guard may use it. No table
    is made over `untabled`. If `root` is only the first part of what `scope` will compute, `whole`
    is all of that: its other parts will read the same values, so the guards must count their uses.
    """
    whole = block(whole or root)
    chosen = _Uses(block(root), scope).chosen(target, labels, untabled)
    ends = {end for use in chosen if use.var for end in use.var.args}
    left: set[Expr] = set()  # to be computed where they are used
    for use in chosen:
        expr, var = use.expr, use.var
        if var and var.op is p.INDEX and not target.has_range_tables:
            yield Placement(expr, var=var, memoized=True)
            continue
        if var and not left.isdisjoint(var.args):
            continue
        guard = _guard(whole, expr, var, scope)
        # A loop that only tells whether to compute a value early costs more than it saves. If the
        # root is a guard itself, each such loop would be placed under further ones, without end.
        may_loop = not is_guard and (expr in ends or scope.has_loop(expr))
        if stays_in_place(expr, guard) or (scope.has_loop(guard) and not may_loop):
            left.add(expr)
        else:
            yield Placement(expr, guard, var)


def _guard(root: Expr, expr: Expr, var: Expr | None, scope: Scope) -> Expr:
    index = var if var and var.op is p.INDEX else None  # no condition depends on a column
    if not all(map(scope.is_safe, (expr, *(var.args if var else ())))):
        return needed(root, expr, index, scope)
    has_loop = scope.has_loop(expr)
    if var or expr.column or has_loop:
        return useful(root, expr, index, scope, by_entry=has_loop)
    return p.TRUE


@dataclass(frozen=True)
class _Use:
    """An expression, with those of its variables whose loops are still to be entered."""

    expr: Expr
    inner: frozenset[Expr]

    @property
    def var(self) -> Expr | None:
        return next(iter(self.inner), None)


class _Uses:
    """All that is still to be computed under a root, each after its operands."""

    def __init__(self, root: Expr, scope: Scope) -> None:
        self.scope = scope
        self.order: list[_Use] = []
        self.users: dict[_Use, list[_Use]] = defaultdict(list)
        # Inside a loop along a row, a reduction along that row still needs all its columns.
        terms = (e.args[0] for e in scope.remaining(root) if is_along_row(e))
        self.whole_rows = set(walk(*terms))
        self._visit(_Use(root, frozenset()))
        # For what depends on one inner variable: the loops over that in which it is used.
        self.loops: dict[_Use, set[_Use]] = defaultdict(set)
        for use in reversed(self.order):
            self._pass_loops(use)

    def _operands(self, use: _Use) -> Iterator[_Use]:
        if use.expr.op is p.FOLD or use.expr in self.scope.memos:
            return
        ends = 2 * use.expr.op.binds
        for at, operand in enumerate(use.expr.operands):
            inner = set(use.inner) if at < ends else {*use.inner, *use.expr.bound}
            if operand.column and operand in self.whole_rows:
                inner.add(operand.column)
            yield _Use(operand, self.scope.free(operand) & inner)

    def _visit(self, use: _Use) -> None:
        for operand in self._operands(use):
            if not self.scope.knows(operand.expr):
                if operand not in self.users:
                    self._visit(operand)
                self.users[operand].append(use)
        self.order.append(use)

    def _pass_loops(self, use: _Use) -> None:
        for user in self.users[use]:
            around = {user} if user.expr.op.binds else set()
            hidden = set(user.expr.bound)
            around |= {loop for loop in self.loops[user] if loop.expr.args[-1] not in hidden}
            self.loops[use] |= {loop for loop in around if loop.expr.args[-1] in use.inner}

    def _is_largest(self, use: _Use) -> bool:
        """Whether some user cannot stand in for it, being in other loops."""
        return any(
            user.expr.op in STRUCTURE
            or (user.inner, self.loops[user]) != (use.inner, self.loops[use])
            for user in self.users[use]
        )

    def _is_repeated(self, use: _Use) -> bool:
        """Whether a loop that uses it lies inside one that it does not depend on."""
        return any(var.op is p.INDEX for loop in self.loops[use] for var in loop.inner)

    def chosen(self, target: Target, labels: Container[Expr], untabled: Expr | None) -> list[_Use]:
        chosen: list[_Use] = []
        memos_left = 0 if self.scope.loops else target.most_memos - len(self.scope.memos)
        for use in (use for use in self.order if can_be_named(use.expr)):
            if not use.var:
                is_chosen = use.expr in labels or self._deserves_name(use)
            elif len(use.inner) > 1 or use.var is untabled:
                is_chosen = False
            elif use.var.op is p.INDEX and not target.has_range_tables:
                is_chosen = memos_left > 0 and self._deserves_memo(use)
                memos_left -= is_chosen
            else:
                left = list(self.scope.remaining(use.expr, (earlier.expr for earlier in chosen)))
                if use.var.op is p.COLUMN:
                    is_chosen = self._deserves_row(use, left, target)
                else:
                    is_chosen = self._deserves_table(use, left)
            if is_chosen:
                chosen.append(use)
        return chosen

    def _deserves_name(self, use: _Use) -> bool:
        expr, users = use.expr, self.users[use]
        in_loop = any(user.inner or user.expr.op.binds for user in users)
        if expr.column:  # it takes many registers, so a cheap one is computed again
            in_loop = in_loop and self.scope.has_function(expr)
        else:
            in_loop = in_loop or any(user.expr.column for user in users)
        return bool(expr.op.binds) or in_loop or is_worth_a_name(expr, len(users))

    def _deserves_row(self, use: _Use, left: list[Expr], target: Target) -> bool:
        """`left` is what it would compute, given what has been placed."""
        if use.expr.op.binds:
            return True
        is_slow = target.divides_slowly and any(part.op is p.QUOTIENT for part in left)
        if is_slow or any(part.op.binds or is_function(part) for part in left):
            cost = FUNCTION_COST
        else:
            cost = int(use.expr.kind is Kind.REAL and use.expr.op in _ROW_ARITHMETIC)
        times = MANY_TIMES if self._is_repeated(use) else len(self.loops[use])
        return cost * (times - 1) >= target.cost_of_a_row_table and self._is_largest(use)

    def _deserves_memo(self, use: _Use) -> bool:
        """A reduction that several loops need, or one that runs again for each part of a row."""
        expr = use.expr
        if expr.op is not p.REDUCE or expr.kind not in FLOATS or expr in self.scope.memos:
            return False
        outermost = (loop for loop in self.loops[use] if all(v.column for v in loop.inner))
        return sum(2 if loop.inner else 1 for loop in outermost) > 1

    def _is_row_to_keep(self, expr: Expr) -> bool:
        """A function that several loops along its row need. Only that row's scope can keep it."""
        uses = (use for use in self.order if use.expr is expr) if is_function(expr) else ()
        loops = {loop for use in uses for loop in self.loops[use]}
        return sum(loop.expr.args[-1].op is p.COLUMN for loop in loops) > 1

    def _deserves_table(self, use: _Use, left: list[Expr]) -> bool:
        expr, loops = use.expr, self.loops[use]
        in_piece = bool(use.var and length_of_piece(use.var))
        if in_piece and any(map(self._is_row_to_keep, left)):
            return False
        in_row_reduction = any(loop.inner for loop in loops)  # which runs once for each block
        if not any(part.op.binds or is_function(part) for part in left):
            return (in_row_reduction or in_piece) and _is_arithmetic(left) and self._is_largest(use)
        # A table of these is filled faster than they are computed one at a time.
        batched = all(is_along_row(part) for part in left if part.op.binds)
        if batched and expr.kind is Kind.REAL and is_along_row(expr):
            return True
        # A test of it may have to stay where it is used: see `stays_in_place`.
        is_tested = expr.kind in FLOATS and any(u.expr.kind is Kind.BOOL for u in self.users[use])
        if is_tested and self._is_repeated(use):
            return True
        if not self._is_largest(use):
            return False
        if len(loops) > 1 or self._is_repeated(use):
            return True
        is_term = not in_row_reduction and all(user.expr.op is p.REDUCE for user in self.users[use])
        return batched and not is_term and (expr.kind is Kind.REAL or in_row_reduction)


def _is_arithmetic(left: list[Expr]) -> bool:
    """Whether it is only arithmetic on tables, and enough of it to be worth vectors."""
    parts = [part for part in left if not is_trivial(part) or part.op in p.LOOP_VARIABLES]
    plain = all(part.kind is Kind.REAL and part.op in _ARITHMETIC for part in parts)
    return plain and (len(parts) > 2 or any(part.op is p.QUOTIENT for part in parts))
