"""Moves work out of a step's inner loop: values, divisors, search tables and choices of case.

Only what is safe to evaluate anywhere is hoisted, so a step reads the same memory and reports the
same errors as if nothing had moved.
"""

from __future__ import annotations

from dataclasses import replace

from ..ir import primitives as p
from ..ir.analysis import known_given, stem, untested, unused_name
from ..ir.expr import Expr, Kind, node, walk
from ..ir.graph import Op
from ..ir.step import UNHOISTED, Case, Function, Hoisted, Step

MAX_MODES = 8


def hoist(op: Op) -> Op:
    program = (_Hoister(s).run() if isinstance(s, Step) and s.functions else s for s in op.program)
    return replace(op, program=tuple(program))


def _is_leaf(expr: Expr) -> bool:
    return not expr.stripped.operands


class _Hoister:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.varying = {var.name for var in step.variables if var is not step.group}
        loops = (e for e in walk(*step.body) if e.op.binds)
        self.varying |= {var.name for loop in loops for var in loop.args[-loop.op.binds :]}
        self.values: dict[str, Expr] = {}
        self.done: dict[Expr, Expr] = {}
        self.tests: dict[Expr, str] = {}

    def run(self) -> Step:
        modes = self.find_modes()
        functions = {
            name: function if name in UNHOISTED else self.function(function)
            for name, function in self.step.functions.items()
        }
        hoisted = Hoisted(self.values, tuple(self.tests.values()), modes)
        return replace(self.step, functions=functions, hoisted=hoisted)

    def invariant(self, expr: Expr) -> bool:
        return not (expr.anchored or expr.has_loop) and expr.names.isdisjoint(self.varying)

    def find_modes(self) -> tuple[int, ...]:
        """A mode is one outcome of the cases' invariant conditions, with a bit for each."""
        if self.step.group is None:
            return (0,)
        cases, modes = self.step.functions["compute"].cases, list[int]()

        def decide(known: dict[Expr, bool]) -> Expr:
            for case in cases:
                for test in filter(self.invariant, case.when):
                    if test not in known and len(modes) <= MAX_MODES:
                        name = unused_name(f"if_{stem(test)}_", self.tests.values())
                        self.tests.setdefault(test, name)
                        arms = (decide({**known, test: outcome}) for outcome in (True, False))
                        return node(p.IF, Kind.INT, self.protected(test), *arms)
                    if not known.get(test):
                        break
                else:
                    if all(map(self.invariant, case.when)):
                        break
            modes.append(sum(1 << bit for bit, test in enumerate(self.tests) if known.get(test)))
            return p.const(modes[-1])

        mode = decide({})
        if not 1 < len(modes) <= MAX_MODES:
            self.tests.clear()
            return (0,)
        self.values["mode"] = mode
        return tuple(modes)

    def function(self, function: Function) -> Function:
        def test(condition: Expr) -> Expr:
            if condition in self.tests:
                return node(p.MODE, Kind.BOOL, condition, value=self.tests[condition])
            return self.visit(condition)

        cases = tuple(
            Case(
                tuple(map(test, case.when)),
                tuple(map(self.visit, case.checks)),
                {name: self.visit(value) for name, value in case.values.items()},
            )
            for case in function.cases
        )
        return replace(function, cases=cases)

    def visit(self, expr: Expr) -> Expr:
        if expr not in self.done:
            core = expr.stripped
            worth = core.op.costly or core.op is p.ITEM or not all(map(_is_leaf, core.operands))
            whole = worth and self.invariant(expr) and core.kind is not Kind.TENSORS
            self.done[expr] = self.store(expr) if whole else self.operands(expr)
        return self.done[expr]

    def operands(self, expr: Expr) -> Expr:
        args, count = expr.args, len(expr.operands)
        if expr.op in (p.GUARD, p.CHECKED):  # its body has a value only once the condition has held
            tested = expr.op is p.GUARD and args[0] in walk(args[1])
            body = self.visit(args[0]) if tested else self.operands(args[0])
            rest = (*map(self.visit, args[1:count]), *args[count:])
            return _with_facts_of(expr, expr.with_args((body, *rest)))
        if expr.op in (p.ORIGIN, p.POSITION):  # only messages need the one; kernels have the other
            return expr
        if expr.op in (p.DIV, p.MOD, p.MULDIV) and self.worth_preparing(expr):
            divider = self.store(node(p.DIVIDER, Kind.DIVIDER, args[-1]))
            return expr.with_args((*map(self.visit, args[:-1]), divider))
        if expr.op is p.SEARCH and self.invariant(args[0]):
            searcher = self.store(node(p.SEARCHER, Kind.SEARCHER, args[0]))
            return expr.with_args((searcher, self.visit(args[1]), args[2]))
        count = len(args) - expr.op.binds if expr.op.binds else count
        rebuilt = expr.with_args((*map(self.visit, args[:count]), *args[count:]))
        return _with_facts_of(expr, rebuilt)

    def worth_preparing(self, division: Expr) -> bool:
        divisor = division.args[-1]
        positive = all(arg.low >= 0 for arg in division.args)
        return positive and divisor.op is not p.CONST and self.invariant(divisor)

    def store(self, expr: Expr) -> Expr:
        value = self.protected(expr)
        name = next((name for name, known in self.values.items() if known is value), None)
        if name is None:
            wanted = expr.name if expr.op is p.LET else f"{stem(expr)}_{expr.stripped.op}_"
            name = unused_name(wanted, [*self.values, "mode"])
            self.values[name] = value
        return node(p.HOISTED, expr.kind, expr, value=name)

    def protected(self, expr: Expr) -> Expr:
        """Away from the tests that guarded it, an absent argument must not be read."""
        absent = sorted(untested(expr), key=lambda optional: optional.name)
        tests = (p.test(p.GIVEN, o) for o in absent if o.name not in known_given(self.step.when))
        return p.choice(p.both(*tests), expr, p.blank(expr))


def _with_facts_of(old: Expr, new: Expr) -> Expr:
    """A fact names its subject, so it must follow when the subject is rebuilt."""
    if old.op not in (p.ASSUME, p.CHECKED) or new is old:
        return new
    was, body = old.args[0], new.args[0]
    tests = (t.with_args(body if a is was else a for a in t.args) for t in p.conjuncts(old.args[1]))
    return new.with_args((body, p.both(*tests)))
