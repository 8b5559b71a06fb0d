"""What an expression needs and checks, and when.

Guards sit inside expressions, and `if`, `and`, `or` and loops decide which of them run. So the
answers here are expressions too. For `x[ids[i]] if keep[i] else 0`:

    checks_of(it)           passes the guard on `ids[i]` if `keep[i]`, and never loads from `x`
    needed(it, ids[i])      is `keep[i]`
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import takewhile

from . import primitives as p
from .algebra import gap
from .expr import INTEGERS, Expr, Kind, Primitive, node, rewrite, walk


def known_given(condition: Expr, holds: bool = True) -> frozenset[str]:
    """The optional values that must be present if `condition` is `holds`."""
    condition = condition.stripped
    if condition.op is p.GIVEN and holds:
        return condition.args[0].reads
    if condition.op is p.NOT:
        return known_given(condition.args[0], not holds)
    if condition.op in (p.IF, p.SELECT):  # `a if test else False` is an `and`, and so on
        test, a, b = condition.args
        taken, other = (a, b) if holds else (b, a)
        if other is p.const(not holds):
            return known_given(test, holds) | known_given(taken, holds)
    if condition.op in (p.AND, p.OR):
        first, second = (known_given(part, holds) for part in condition.args)
        return first | second if (condition.op is p.AND) == holds else first & second
    return frozenset()


def _disjuncts(test: Expr) -> list[Expr]:
    return [d for arg in test.args for d in _disjuncts(arg)] if test.op is p.OR else [test]


@lru_cache(maxsize=1 << 14)  # the conditions of a backward share most of their parts
def implies(condition: Expr, test: Expr) -> bool:
    """Whether `test` follows from `condition` by their structure alone, as `a` does from
    `(a and b) or (a and c)`."""
    if test.op is p.AND:
        return all(implies(condition, part) for part in test.args)
    if test.op is p.OR and any(implies(condition, part) for part in test.args):
        return True
    if condition is test or condition.op not in (p.AND, p.OR):
        return condition is test
    return (any if condition.op is p.AND else all)(implies(part, test) for part in condition.args)


def jointly(*conditions: Expr) -> Expr:
    """`both` for the host's conditions, without a test that the others imply."""
    tests = list(dict.fromkeys(test for c in conditions for test in p.conjuncts(c)))

    def is_implied(test: Expr) -> bool:
        return test.op is p.OR and any(set(p.conjuncts(d)) <= set(tests) for d in _disjuncts(test))

    return p.both(*(test for test in tests if not is_implied(test)))


def arms(expr: Expr) -> list[tuple[Expr, bool]]:
    """Each later operand of a lazy node, with the outcome of the first that leads to it."""
    return list(zip(expr.args[1:], (expr.op is not p.OR, False), strict=False))


def with_arms(expr: Expr, result: Callable[[Expr], Expr], skipped: Expr) -> tuple[Expr, Expr]:
    """The `result` for the arm that a lazy node takes if its first operand holds, and if it does
    not. `and` and `or` have only one arm, so `skipped` stands for the other."""
    taken = {outcome: result(arm) for arm, outcome in arms(expr)}
    return taken.get(True, skipped), taken.get(False, skipped)


def chained(expr: Expr, op: Primitive) -> list[Expr]:
    """The operands of nested nodes of one primitive: `a`, `b` and `c` of `max(a, max(b, c))`."""
    if expr.stripped.op is not op:
        return [expr]
    return [operand for arg in expr.stripped.args for operand in chained(arg, op)]


def untested(*roots: Expr) -> frozenset[Expr]:
    """The optional values that are read with no test, in the expression, that they are given."""
    found: dict[Expr, frozenset[Expr]] = {}
    for expr in walk(*roots):
        if expr.op.lazy:
            found[expr] = found[expr.args[0]].union(
                value
                for arm, outcome in arms(expr)
                for value in found[arm]
                if value.name not in known_given(expr.args[0], outcome)
            )
        else:
            own = frozenset([expr.args[1].plain] if expr.op is p.UNWRAP else [])
            found[expr] = own.union(*(found[operand] for operand in expr.operands))
    return frozenset().union(*(found[root] for root in roots))


def all_given(optionals: Iterable[Expr]) -> Expr:
    return p.both(*(p.test(p.GIVEN, o) for o in sorted(optionals, key=lambda o: o.name)))


def can_speculate(expr: Expr) -> bool:
    """Whether it is safe to evaluate where the program would not have."""
    return not expr.anchored and not untested(expr)


def variables(*roots: Expr) -> list[Expr]:
    """The free loop variables, and those in their ranges. Each comes after those in its range."""
    free = frozenset().union(*(root.names for root in roots))
    found: dict[str, Expr] = {}
    seen: set[Expr] = set()

    def visit(expr: Expr, names: frozenset[str]) -> None:
        if expr not in seen and (names := names & expr.names):
            if names == free & expr.names:  # no loop on the way has hidden one of its variables
                seen.add(expr)
            for arg in expr.args:
                visit(arg, names)
            if expr.op in p.LOOP_VARIABLES and expr.name in names:
                found.setdefault(expr.name, expr)

    for root in roots:
        visit(root, free)
    return list(found.values())


def select(condition: Expr, a: Expr, b: Expr) -> Expr:
    """`a if condition else b`.

    Kernels may disagree on a condition that is inexact or varies along a row, and errors must not
    depend on that. So both arms are then evaluated, with their checks. An arm is still skipped if
    it reads an optional value that the condition tests for, and that is absent.
    """
    if not (condition.inexact or condition.column):
        return p.choice(condition, a, b)
    result = node(p.SELECT, a.kind, condition, a, b)
    for holds, arm, other in ((True, a, b), (False, b, a)):
        if names := known_given(condition, holds):
            result = p.choice(all_given(o for o in untested(arm) if o.name in names), result, other)
    return result


def _fold_over(root: Expr, rule: Callable[[Expr, dict[Expr, Expr]], Expr]) -> Expr:
    done: dict[Expr, Expr] = {}
    for expr in walk(root):
        done[expr] = rule(expr, done)
    return done[root]


def always_holds(check: Expr) -> bool:
    """Whether it is true unless it fails."""
    if check.op in (p.AND, p.IF):
        return all(map(always_holds, check.args[-2:]))
    if check.op is p.OR:
        return always_holds(check.args[1])
    return check.stripped is p.TRUE or (check.op is p.REDUCE and check.value is p.ALL)


@lru_cache(maxsize=4096)
def checks_of(root: Expr) -> Expr:
    """A bool that passes the same guards in the same order, and computes only what they need.

    A row's checks do not depend on its column, and are run even if it has none.
    """

    def rule(expr: Expr, done: dict[Expr, Expr]) -> Expr:
        if not expr.can_fail:
            return p.TRUE
        if expr.op is p.GUARD:
            own = p.guard(p.TRUE, expr.args[1], expr.value, *expr.args[2:])
            return all_once(done[expr.args[1]], own, done[expr.args[0]])
        if expr.op is p.FOLD:
            return p.either(p.test(p.EQ, expr, expr), p.TRUE)
        if expr.op is p.REDUCE:
            term, var = expr.args
            return done[term] if var.op is p.COLUMN else for_all(var, done[term])
        if expr.op is p.AND and always_holds(expr.args[0]):
            return all_once(*(done[part] for part in expr.args))
        if expr.op.lazy and any(arm.can_fail for arm in expr.args[1:]):
            rest = p.choice(expr.args[0], *with_arms(expr, done.__getitem__, p.TRUE))
            return all_once(done[expr.args[0]], rest)
        return all_once(*(done[operand] for operand in expr.operands))

    return _fold_over(root, rule)


def for_all(var: Expr, check: Expr) -> Expr:
    """The check in each iteration of a loop.

    Leading parts that do not depend on the variable are checked once, before the loop, where the
    first iteration would have met them. So the first failure is the same whether or not a pass has
    simplified the variable out of a part.
    """
    ends, parts = all_once(checks_of(var.start), checks_of(var.stop)), p.conjuncts(check)
    once = [*takewhile(lambda part: var.name not in part.reads, parts)]
    later = p.test(p.GT, var, var.start)
    own = [
        p.either(later, part) if part.has_loop and var.name not in part.reads else part
        for part in parts[len(once) :]
    ]
    if not all(part.op is p.REDUCE and part.args[1] is var for part in once):
        once = [p.choice(is_not_empty(var), p.both(*once), p.TRUE)]
    rest, loops = _without_loops(p.both(*own), var)
    each = p.TRUE if rest is p.TRUE else p.reduce(p.ALL, rest, var)
    last = (
        p.choice(for_any(var, reached), loop, p.TRUE)
        for loop, reached in loops.items()
        if loop is not each
    )
    return all_once(ends, *once, each, *last)


def _without_loops(check: Expr, var: Expr) -> tuple[Expr, dict[Expr, Expr]]:
    """Splits a check into the rest, and its inner loops that do not depend on `var`, each with the
    condition that leads to it. Left inside the loop over `var`, they would take quadratic time."""
    rest: list[Expr] = []
    loops: dict[Expr, Expr] = {}
    for part in p.conjuncts(check):
        found: list[tuple[Expr, Expr]] = []
        if part.has_loop and var.name not in part.names:
            found.append((part, p.TRUE))
        elif part.has_loop and part.op is p.IF:
            test, kept = part.args[0], []
            for arm, taken in zip(part.args[1:], (test, p.negation(test)), strict=True):
                arm, inner = _without_loops(arm, var)
                kept.append(arm)
                found += ((loop, p.both(taken, reached)) for loop, reached in inner.items())
            rest.append(checks_of(test) if kept == [p.TRUE] * 2 else p.choice(test, *kept))
        else:
            rest.append(part)
        for loop, reached in found:
            loops[loop] = p.either(loops.get(loop, p.FALSE), reached)
    return all_once(*rest), loops


def all_once(*checks: Expr) -> Expr:
    """Their conjunction, with each part only in its first place."""
    return p.both(*dict.fromkeys(part for check in checks for part in p.conjuncts(check)))


def is_not_empty(var: Expr) -> Expr:
    return p.test(p.LT, var.start, var.stop)


def for_any(var: Expr, condition: Expr) -> Expr:
    """Whether the condition holds in some iteration, with no loop if that can be told without."""
    if condition is p.FALSE:
        return condition
    if var.name not in condition.names:
        return p.both(is_not_empty(var), condition)
    tests: list[Expr] = []
    for test in p.conjuncts(condition):
        if var.name not in test.names:
            tests.append(test)
        elif _is_limit(test, var):  # if any iteration passes it, the first does
            first = var.start if test.args[0] is var else p.ZERO
            tests.append(test.with_args((first, test.args[1])))
        else:
            return p.reduce(p.ANY, condition, var)
    return p.both(is_not_empty(var), *tests)


def _is_limit(test: Expr, var: Expr) -> bool:
    """Whether the test is like `var < n`, which can only go from true to false."""
    rises = test.op in (p.LT, p.LE) and test.args[0] in (var, p.position(var))
    return rises and var.op is p.INDEX and var.name not in test.args[1].names


def _rebinds(expr: Expr, target: Expr) -> bool:
    """Whether it is a loop over one of the target's variables. The same node then means another
    value inside that loop."""
    return any(var.name in target.names for var in expr.bound)


def without(root: Expr, target: Expr, is_known: Callable[[Expr], bool] = lambda _: False) -> Expr:
    """Puts a blank in the place of `target`, for a `root` that mentions but never evaluates it.

    The blank has the fact `false`. That keeps a read at it from being speculated, and the
    interpreter's audit fails if it is ever reached. Nodes that pass `is_known` are left as they
    are.
    """
    if target.op.variable:  # it has a value even where it is not needed
        return root
    unused = p.blank(target)
    if target.anchored or target.kind in INTEGERS:
        unused = p.checked(unused, p.FALSE)

    @cache
    def visit(expr: Expr) -> Expr:
        if expr is target:
            return unused
        if expr in around or is_known(expr) or _rebinds(expr, target):
            return expr
        return expr.with_args(map(visit, expr.args))

    around = variables(root)  # a loop variable must keep the range that its loop has
    return visit(root)


def needed(root: Expr, target: Expr) -> Expr:
    """A bool that holds exactly if evaluating `root` evaluates `target`."""

    def rule(expr: Expr, done: dict[Expr, Expr]) -> Expr:
        if expr is target:
            return p.TRUE
        found = [done[operand] for operand in expr.operands]
        if _rebinds(expr, target) and not expr.args[-1].op.along_row:  # a row stays the same row
            found[-1] = p.FALSE
        elif expr.op is p.REDUCE and expr.args[1].op is p.INDEX:
            found[-1] = for_any(expr.args[1], found[-1])
        elif expr.op is p.FOLD and found[-1] is not p.FALSE:
            found[-1] = is_not_empty(expr.args[-1])
        elif expr.op.lazy and any(arm is not p.FALSE for arm in found[1:]):
            a, b = with_arms(expr, done.__getitem__, p.FALSE)
            found[1:] = [a if a is b else p.choice(expr.args[0], a, b)]
        return p.TRUE if p.TRUE in found else p.any_of(found)

    # The answer must not evaluate the target. A test in it that would is never reached, as an
    # earlier one holds by then, so the target is blanked out. A bool is not: it may be the same
    # node as a test that is made here, such as that a loop is not empty.
    test = _fold_over(root, rule)
    return test if target.kind is Kind.BOOL else without(test, target)


def assuming(body: Expr, condition: Expr) -> Expr:
    """`body`, with the condition attached if that tells anything new about it."""
    known = condition.op is p.GE and body.low >= condition.args[1].high
    return p.assume(body, condition) if p.narrows(body, condition) and not known else body


def passed(value: Expr) -> Expr:
    """A host value for use after a `Check` of it: each guard has become the fact that it proved."""

    def rule(expr: Expr) -> Expr:
        if expr.op is p.LET:
            return expr.args[0]
        if expr.op is not p.GUARD:
            return expr
        body, condition = expr.args[:2]
        return assuming(body, condition)

    return rewrite(value, rule)


@dataclass(frozen=True)
class Segment:
    """The range from `starts[number]` to `starts[number + 1]`, where `starts` ascends."""

    starts: Expr  # with its HOLDS
    number: Expr
    limit: Expr | None  # what every start is at most, if that is known


def segment_of(var: Expr) -> Segment | None:
    start, stop = var.start.stripped, var.stop.stripped
    if not start.op is stop.op is p.LOAD or start.args[0].plain is not stop.args[0].plain:
        return None
    fact = p.holds_of(start.args[0])
    if fact is None or not fact.value.ascending or gap(stop.args[1], start.args[1]) != 1:
        return None
    return Segment(start.args[0], start.args[1], fact.args[1] if fact.args[1:] else None)


def implied(levels: Sequence[Expr], stated: Iterable[Expr]) -> set[Expr]:
    """The `stated` loop variables, and those that they determine. In
    `for b in B, i in segment(offsets, b)`, the row `i` determines the segment `b`."""
    known = set(stated)
    for level in reversed(levels):
        segment = segment_of(level) if level in known else None
        if segment and segment.starts.reads.isdisjoint(var.name for var in levels):
            known.add(segment.number.stripped)
    return known


def is_on_host(value: Expr) -> bool:
    """Whether the host can compute it before the step runs."""
    on_device = (p.INDEX, p.LOAD, p.LOAD_BITS, p.SEARCH)
    return not value.anchored and not any(e.op in on_device for e in walk(value))


def is_dense(var: Expr) -> bool:
    """Whether a loop runs from 0 to a size that the host knows."""
    return var.start is p.ZERO and is_on_host(var.stop)


def extent_of(var: Expr) -> Expr | None:
    """A size that the host knows, and that the variable is below in every iteration."""
    segment = segment_of(var)
    if segment and segment.limit:
        return segment.limit if is_on_host(segment.limit) else None
    stop = var.stop.stripped
    fact = p.holds_of(stop.args[0]) if stop.op is p.LOAD and not variables(*var.args) else None
    if fact and fact.value.ascending and fact.args[1:] and var.low >= 0 and not var.stop.anchored:
        return fact.args[1] if is_on_host(fact.args[1]) else None  # the rows of all segments
    return var.stop if is_dense(var) else None


def root_name(tensor: Expr) -> str:
    """The name of the tensor or list that a read, an item or a view comes from. Of a choice between
    two, it is that of the first; `precision.root_names` gives both."""
    while tensor.op is not p.NAME:
        tensor = tensor.args[1] if tensor.op is p.IF else tensor.args[0]
    return tensor.name


def stem(expr: Expr) -> str:
    """A name for a value that has none in the YAML, from the first named thing in it."""
    if expr.op.variable or expr.op is p.LET:
        return expr.name.rstrip("_")
    operands = expr.args[1:] if expr.op in (p.IF, p.SELECT) else expr.args
    return stem(operands[0]) if operands else "value"


def unused_name(stem: str, taken: Iterable[str]) -> str:
    """Names that end in an underscore are the generator's, so they never hide one in the YAML."""
    taken = set(taken)
    candidates = (f"{stem.rstrip('_')}{number}_" for number in range(2, len(taken) + 3))
    return stem if stem not in taken else next(name for name in candidates if name not in taken)
