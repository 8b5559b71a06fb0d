"""Moves work out of a step's inner loop: values, divisors, search tables and choices of case.

Only what cannot fail is lifted, so a step reports the same errors as if nothing had moved.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from .. import expr as ex
from ..expr import Expr, Kind
from ..model import Branch, Function, Step, Tensor
from .linear import stem

MAX_MODES = 8

_READS = ("load", "load_unsigned", "search", "item", "searcher")


@dataclass(frozen=True)
class Lifted:
    """`values` are computed once per group; a loop is compiled for each of `modes`."""

    functions: Mapping[str, Function]
    values: Mapping[str, Expr]
    modes: tuple[int, ...]


def root_name(tensor: Expr) -> str:
    """The tensor or list that an expression of either kind comes from."""
    return str(tensor.value) if tensor.op == "name" else root_name(tensor.args[0])


def lift(step: Step, tensors: Mapping[str, Tensor]) -> Lifted:
    return _Lifter(step, tensors).run()


class _Lifter:
    def __init__(self, step: Step, tensors: Mapping[str, Tensor]) -> None:
        self.step = step
        self.tensors = tensors
        params = (p for function in step.functions.values() for p in function.params)
        self.varying = {param.value for param in params if param is not step.group}
        self.varying |= ex.bound_names(*step.exprs)
        self.values: dict[str, Expr] = {}
        self.done: dict[Expr, Expr] = {}
        self.bits: dict[Expr, int] = {}

    def run(self) -> Lifted:
        modes = self.find_modes()
        functions = {
            name: function if name == "check_total" else self.function(function)
            for name, function in self.step.functions.items()
        }
        return Lifted(functions, self.values, modes)

    def invariant(self, expr: Expr) -> bool:
        return not expr.can_fail and expr.names.isdisjoint(self.varying)

    def find_modes(self) -> tuple[int, ...]:
        """A mode is one outcome of the cases' invariant conditions, as a bit for each."""
        if self.step.group is None:
            return (0,)
        branches = self.step.functions["compute"].branches
        modes: list[int] = []

        def decide(known: dict[Expr, bool]) -> Expr:
            for branch in branches:
                for test in filter(self.invariant, branch.when):
                    if test not in known and len(modes) <= MAX_MODES:
                        self.bits.setdefault(test, len(self.bits))
                        arms = (decide({**known, test: outcome}) for outcome in (True, False))
                        return ex.node("if", Kind.INT, test, *arms)
                    if not known.get(test):
                        break
                else:
                    if all(map(self.invariant, branch.when)):
                        break
            modes.append(sum(1 << self.bits[test] for test, holds in known.items() if holds))
            return ex.const(modes[-1])

        mode = decide({})
        if not 1 < len(modes) <= MAX_MODES:
            self.bits.clear()
            return (0,)
        self.values["mode"] = self.protected(mode, frozenset())
        return tuple(modes)

    def function(self, function: Function) -> Function:
        def test(condition: Expr) -> Expr:
            if condition in self.bits:
                return ex.node("mode", Kind.BOOL, value=self.bits[condition])
            return self.visit(condition)

        branches = tuple(
            Branch(
                tuple(map(test, branch.when)),
                tuple(map(self.visit, branch.checks)),
                {name: self.visit(value) for name, value in branch.values.items()},
            )
            for branch in function.branches
        )
        return replace(function, branches=branches)

    def visit(self, expr: Expr) -> Expr:
        if expr not in self.done:
            whole = self.invariant(expr) and any(arg.args for arg in expr.args)
            whole |= self.invariant(expr) and expr.op in (
                *_READS,
                "div",
                "mod",
                "product",
                "sum",
                "largest",
            )
            self.done[expr] = self.store(expr) if whole else self.operands(expr)
        return self.done[expr]

    def operands(self, expr: Expr) -> Expr:
        if expr.op == "guard":  # its body has a value only once the condition has held
            return expr.with_args((self.operands(expr.args[0]), *map(self.visit, expr.args[1:])))
        if expr.op == "origin":  # only messages need it
            return expr
        if expr.op in ("div", "mod", "muldiv") and self.worth_preparing(expr):
            divider = self.store(ex.node("divider", Kind.DIVIDER, expr.args[-1]))
            return expr.with_args((*map(self.visit, expr.args[:-1]), divider))
        if expr.op == "search" and self.invariant(expr.args[0]):
            searcher = self.store(ex.node("searcher", Kind.SEARCHER, expr.args[0]))
            return expr.with_args((searcher, self.visit(expr.args[1])))
        return expr.with_args(map(self.visit, expr.args))

    def worth_preparing(self, division: Expr) -> bool:
        divisor = division.args[-1]
        positive = all(arg.low >= 0 for arg in division.args)
        return positive and divisor.op != "const" and self.invariant(divisor)

    def store(self, expr: Expr) -> Expr:
        value = self.protected(expr, frozenset())
        name = next((name for name, known in self.values.items() if known is value), None)
        if name is None:
            name = expr.value if expr.op == "let" else f"{stem(expr)}_{expr.op}_"
            if name in self.values or name == "mode":
                name = f"{name.rstrip('_')}_{len(self.values)}_"
            self.values[name] = value
        return ex.alike(expr, "lifted", value=name)

    def protected(self, expr: Expr, given: frozenset[str]) -> Expr:
        """Away from the test that guarded it, a read of an absent tensor must not happen."""
        if expr.op in ("if", "and", "or"):
            test, *arms = expr.args
            holds = (expr.op != "or", False)
            inner = (
                self.protected(a, given | ex.known_given(test, h))
                for a, h in zip(arms, holds, strict=False)
            )
            return expr.with_args((self.protected(test, given), *inner))
        tensor = self.tensors.get(root_name(expr.args[0])) if expr.op in _READS else None
        if tensor and tensor.optional and tensor.name not in given:
            present = ex.node("given", Kind.BOOL, tensor.ref)
            read = self.protected(expr, given | {tensor.name})
            return ex.alike(expr, "if", present, read, ex.alike(expr, "blank", value=tensor.name))
        return expr.with_args(self.protected(arg, given) for arg in expr.args)
