"""The functions of a step that has a tuned kernel, which calls them in each iteration.

What is the same in all iterations, or in all those of a group, is computed once by one more
function, `hoist`. Its result has those values and the mode: the outcomes of the invariant
conditions among the step's cases. A kernel compiles its loop for each mode that can occur.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..ir import primitives as p
from ..ir.analysis import known_given, stem
from ..ir.expr import Expr, Kind, Primitive, Syntax, node, rewriter, walk
from ..ir.step import Case, Function, Step
from ..ir.traverse import mapped
from .lower import Lowering, Out
from .names import Labels, Names
from .placement import invariants, is_invariant, present
from .scope import Scope
from .statements import (
    Assign,
    Block,
    If,
    Return,
    field,
    intrinsic,
    local,
    nodes_in,
    without_unused,
)
from .targets import NUMBERS
from .tiles import tile_functions

MAX_MODES = 8
UNHOISTED = ("check_total", "validate")  # the functions that run outside a step's own loop

_MODE = Primitive("mode", cpp=Syntax("context.in_mode(hoisted, {value})"))  # its value names a bit


@dataclass(frozen=True)
class Body:
    parameters: tuple[Expr, ...]
    statements: Block


@dataclass(frozen=True)
class Functions:
    bodies: Mapping[str, Body]
    tiles: Mapping[str, Block]  # some of them again, for a tile of iterations
    hoist: Block
    hoisted: Mapping[str, Expr]  # what `hoist` gives, by name
    mode_bits: tuple[str, ...]
    modes: tuple[int, ...]

    @property
    def statements(self) -> Block:
        blocks = (
            self.hoist,
            *(body.statements for body in self.bodies.values()),
            *self.tiles.values(),
        )
        return tuple(statement for block in blocks for statement in block)


def lower_check(check: Expr, names: Names) -> Block:
    """Of a host program."""
    labels, out = Labels(), Out()
    check = rewriter(labels.taken_from)(check)
    Lowering(NUMBERS, names.copy(), labels).check(check, Scope().counting(check), out)
    return tuple(out)


def lower_functions(step: Step, names: Names) -> Functions:
    labels = Labels()
    step = mapped(step, rewriter(labels.taken_from))
    modes = _Modes(step, names)
    in_loop = {
        name: modes.applied(f) for name, f in step.functions.items() if name not in UNHOISTED
    }
    step = step.with_functions(**in_loop)

    lowering, early, hoist = Lowering(NUMBERS, names.copy(), labels), Scope(), Out()
    exprs = (expr for function in in_loop.values() for expr in function.exprs)
    for placement in invariants(exprs, modes.varying, known_given(step.when)):
        lowering.place(placement, early, hoist)
    members = {
        expr: intrinsic(f"hoisted.{names[name.name]}", kind=expr.kind)
        for expr, name in early.placed.items()
    }

    bodies = {
        name: _body(step, function, members if name in in_loop else {}, names, labels)
        for name, function in step.functions.items()
    }
    tiles = tile_functions(step, Scope(placed=members | modes.in_tiles), names, labels)

    blocks = (*(body.statements for body in bodies.values()), *tiles.values())
    read = set(nodes_in(statement for block in blocks for statement in block))
    kept = {early.placed[expr]: expr for expr, member in members.items() if member in read}
    hoist += (Assign(field(names[name.name]), name) for name in kept)
    if modes.bits:
        hoist.append(Assign(field("mode"), lowering.value(modes.choice, early, None)))
    hoisted = {names[name.name]: expr for name, expr in kept.items()}
    bits = tuple(bit.name for bit in modes.bits.values())
    return Functions(bodies, tiles, without_unused(tuple(hoist)), hoisted, bits, modes.modes)


def _body(
    step: Step, function: Function, hoisted: dict[Expr, Expr], names: Names, labels: Labels
) -> Body:
    scope = Scope(placed=hoisted).counting(*function.exprs)
    names, parameters, out = names.copy(), list(function.params), Out()
    if step.sink.positioned and parameters and (var := parameters[-1]) is step.levels[-1]:
        parameters.append(local(names.fresh(f"{var.name}_position"), Kind.INT))
        scope.placed[p.measure(p.POSITION, var, var.start)] = parameters[-1]
    lowering = Lowering(NUMBERS, names, labels)

    def answer(case: Case, when: tuple[Expr, ...], scope: Scope, out: Out) -> None:
        if when:  # conditions nest, so that what one computes is still at hand in the answer
            test, inner = lowering.value(when[0], scope, out), Out()
            answer(case, when[1:], scope.assuming(when[0]), inner)
            # An earlier case is taken to be the more usual. A mode is known when it is compiled.
            out.append(If(test, tuple(inner), likely=when[0].op is not _MODE))
            return
        for check in case.checks:
            lowering.check(check, scope, out)
        values = {key: lowering.value(value, scope, out) for key, value in case.values.items()}
        out += (*(Assign(field(key), value) for key, value in values.items()), Return(p.TRUE))

    for case in function.cases:
        answer(case, case.when, scope, out)
    return Body(tuple(parameters), without_unused(tuple(out)))


class _Modes:
    """A mode has a bit for each invariant condition that the cases test on their way."""

    def __init__(self, step: Step, names: Names) -> None:
        self._names, self._given = names, known_given(step.when)
        self.varying = {var.name for var in step.variables if var is not step.group}
        self.varying |= {var.name for e in walk(*step.body) for var in e.bound}
        self.bits: dict[Expr, Expr] = {}  # by the conditions that they stand for
        self.modes: tuple[int, ...] = ()
        self.choice = self._decide(step.functions["compute"].cases, {}) if step.group else p.ZERO
        if not 1 < len(self.modes) <= MAX_MODES:
            self.bits, self.modes = {}, (0,)

    def _decide(self, cases: tuple[Case, ...], known: dict[Expr, bool]) -> Expr:
        """The mode, given the outcomes of some tests."""
        for case in cases:
            tests = [test for test in case.when if is_invariant(test, self.varying)]
            unmet = next((test for test in tests if not known.get(test)), None)
            if unmet is None and len(tests) == len(case.when):
                break  # no later case is reached
            if unmet is not None and unmet not in known and len(self.modes) <= MAX_MODES:
                if unmet not in self.bits:
                    name = self._names.fresh(f"if_{stem(unmet)}")
                    self.bits[unmet] = node(_MODE, Kind.BOOL, value=name)
                arms = (self._decide(cases, {**known, unmet: way}) for way in (True, False))
                return p.choice(p.both(present(unmet, self._given), unmet), *arms)
        self.modes += (sum(1 << bit for bit, test in enumerate(self.bits) if known.get(test)),)
        return p.const(self.modes[-1])

    @property
    def in_tiles(self) -> dict[Expr, Expr]:
        """A tile's code is compiled once, so it tests the bits when it runs."""
        return {
            test: intrinsic(f"(hoisted.mode >> {test.name} & 1)", kind=Kind.BOOL)
            for test in self.bits.values()
        }

    def applied(self, function: Function) -> Function:
        cases = (
            replace(c, when=tuple(self.bits.get(t, t) for t in c.when)) for c in function.cases
        )
        return replace(function, cases=tuple(cases))
