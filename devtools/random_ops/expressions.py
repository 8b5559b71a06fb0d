"""Random expressions of a kind: `int`, `bool`, `float`, or `row D` for a row of width D.

Floats stay of moderate size and away from poles, so that a result can be told from rounding.
"""

from __future__ import annotations

import re
from dataclasses import replace

from . import ranges, reads
from .place import Let, Place

# A capital in braces is a hole for an integer, a bool, a float, the same kind as the whole, or
# `A`ny of the last two. `{1}` repeats the first hole.
_INTEGERS = """({I} + {I}); ({I} - {I}); ({I} * {I}); ({I} % 7); ({I} // 3); ({I} % -5); (-{I});
    ({I} // max({I}, 1)); ({I} % max({I}, 1)); ({I} // {I}); min({I}, {I}); max({I}, {I});
    ({I} if {B} else {I}); ({I} if {B} else {I}); abs({I}); wrap({I} * {I} + 1); (({I} % 9) ** 2);
    int(unsigned({I}) % 11); int(muldiv({I} % 50, 3, max({I}, 1))); ({I} + 1)"""
_BITS = """({I} & {I}); ({I} | 5); ({I} ^ {I}); ({I} >> ({I} % 64)); (({I} % 100) << 3);
    wrap({I} << 40); int(unsigned({I}) >> 60)"""
_BOOLS = """({I} < {I}); ({I} >= {I}); ({I} == {I}); ({I} % 2 == 0); ({I} != 0); (0 <= {I} < 4);
    (not {B}); ({B} and {B}); ({B} or {B}); ({B} == {B}); ({B} if {B} else {B});
    overflows({I} * {I}); ({F} < {F}); ({F} > 0.1); ({F} > 0.1)"""
_FLOATS = """({S} + {A}); ({A} - {S}); ({S} * {A}); ({A} * {S}); ({S} * {1}); (-{S}); abs({S});
    ({S} / (1.5 + {A} ** 2)); ({A} / (1 + abs({S}))); min({S}, {A}); max({A}, {S}); ({S} * 0.5);
    ({S} if {B} else {A}); ({A} if {B} else {S}); ({S} if {1} > 0.2 else {A}); ({S} + {I} % 3)"""
_FUNCTIONS = """tanh({S}); sigmoid({S}); erf({S}); exp(min({S}, 1.5)); log(1 + {S} ** 2);
    sqrt(0.5 + abs({S})); ((1 + abs({S})) ** 0.7); (1.3 ** tanh({S})); ({S} * sigmoid({1}));
    (log({S}) if {1} > 0.3 else 0.0); (1 / {S} if abs({1}) > 0.4 else {A})"""
FLOAT_FORMS = f"{_FLOATS};{_FUNCTIONS}"
_FORMS = {
    "int": (_INTEGERS, _BITS),
    "bool": (_BOOLS, "({F} >= {F})"),
    "float": (_FLOATS, _FUNCTIONS),
}
_CONSTANTS = {
    "int": ["0", "1", "2", "3", "(-1)", "5"],
    "bool": ["true", "false"],
    "float": ["0.5", "1.0", "(-0.75)", "2.0", "0.0"],
}


def expression(place: Place, kind: str, depth: int) -> str:
    op = place.op
    if (uses := place.uses(kind)) and op.chance(0.3):
        return op.pick(uses)
    if depth <= 0:
        return _leaf(place, kind)
    text = _compound(place, kind, depth)
    return place.named(kind, text) if place.kernel and op.chance(0.12) else text


def _compound(place: Place, kind: str, depth: int) -> str:
    op = place.op
    if op.has_state and place.kernel and op.chance(0.12):
        return _drawn(place, kind, depth)
    nested = 0.4 if len(place.loops) < 3 else 0.15
    if place.reduces and kind != "bool" and (kind == "int" or not place.exact):
        if op.chance(nested / (3 if kind == "int" else 1)):
            return _reduction(place, kind, depth)
        if kind == "float" and op.chance(0.3):
            return _along_row(place, depth)
    if place.kernel and kind in ("int", "float") and op.chance(0.02):
        return _fold(place, kind)
    anywhere, in_kernels = _FORMS.get(kind, _FORMS["float"])
    return _filled(place, kind, depth, in_kernels if place.kernel and op.chance(0.25) else anywhere)


def _drawn(place: Place, kind: str, depth: int) -> str:
    op = place.op
    integers = [loop.name for loop in place.loops if op.chance(0.8)]
    integers += [_leaf(place.exactly(), "int") for _ in range(op.chance(0.3))]
    number = f"uniform({', '.join(integers)})"
    if kind in ("int", "bool"):
        return f"int({number} * 5)" if kind == "int" else f"({number} < {op.probability()})"
    value = expression(place, kind, depth - 1)
    if op.chance(0.25):
        return f"({value} * {number})"
    return f"dropout({', '.join([value, op.probability(), *integers])})"


def _filled(place: Place, kind: str, depth: int, forms: str) -> str:
    op, holes = place.op, list[str]()

    def fill(match: re.Match[str]) -> str:
        if match[1] == "1":
            return holes[0]
        kinds = {"I": "int", "B": "bool", "F": "float", "S": kind, "A": op.pick([kind, "float"])}
        inner = place.exactly() if kind == "int" or match[1] == "I" else place
        holes.append(expression(inner, kinds[match[1]], depth - op.pick([1, 1, 2])))
        return holes[-1]

    return re.sub(r"\{(\w)\}", fill, op.pick(forms.split(";")).strip())


def _leaf(place: Place, kind: str) -> str:
    op = place.op
    states = [name for name, its_kind in place.states if its_kind == kind]
    if states and (kind == "int" or not place.exact) and op.chance(0.5):
        return op.pick(states)
    if kind.startswith("row"):
        return reads.row(place, kind.removeprefix("row "))
    own = [name for name, its_kind in place.values if its_kind == kind]
    if own and op.chance(0.7):
        return op.pick(own)
    if place.loops and place.kernel and op.chance({"int": 0.5, "bool": 0.4, "float": 0.75}[kind]):
        return reads.element(place, kind)
    if kind == "int" and place.loops and op.chance(0.6):
        return reads.of_loops(place)
    if kind == "float" and op.chance(0.2):
        return f"float({_leaf(place, 'int')} % 4)"
    if op.chance(0.05 if kind == "bool" else 0.4):
        return op.pick(_CONSTANTS[kind])
    return reads.of_host(place, kind)


def _reduction(place: Place, kind: str, depth: int) -> str:
    op, inner, clauses = place.op, place, ""
    for _ in range(op.pick([1] * 9 + [2])):
        loop, over = ranges.draw(inner)
        over = inner.named("range", over) if "(" in over and op.chance(0.3) else over
        inner = inner.inside(loop)
        clauses += f" for {loop.name} in {over}"
        if op.chance(0.2):
            clauses += f" if {expression(inner, 'bool', 1)}"
    term = expression(inner, kind, depth - 1)
    if kind == "int":
        return f"{op.pick(['sum', 'sum', 'min', 'max'])}({term} % 100{clauses})"
    if op.chance(0.15):
        return _softmax(place, inner, term, clauses)
    forms = ["sum({})"] * 4 + ["max(max({}), -1.5)", "min(1.5, min({}))"]
    unbounded = op.pick(["max({})", "min({})"])  # infinite, if it has no terms
    if op.chance(0.5):
        forms.append(unbounded)
    return op.pick(forms).format(term + clauses)


def _softmax(place: Place, inner: Place, term: str, clauses: str) -> str:
    """The mean of the terms, weighted by a softmax of scores."""
    score = expression(inner, "float", 1)
    top = place.named("top", f"detach(max({score}{clauses}))", parameter=False)
    weight = f"exp({score} - {top})"
    mass = place.named("mass", f"sum({weight}{clauses})", parameter=False)
    return f"sum({weight} / {mass} * {term}{clauses})"


def _along_row(place: Place, depth: int) -> str:
    extremes = ["max(max({}), -1.5)", "min({})"]
    form = place.op.pick(["dot({}, {})"] * 5 + ["sum({})"] * 3 + extremes)
    kind = f"row {place.op.width()}"
    return form.format(*(expression(place, kind, depth - 2) for _ in range(form.count("{}"))))


def _fold(place: Place, kind: str) -> str:
    op, plain = place.op, replace(place, reduces=False, exact=True, lets=[])
    name, value, counter = op.name("f"), op.name("v"), op.name("k")
    inner = replace(plain, values=(*place.values, (value, kind), (counter, "int")))
    kept = f"tanh({value})" if kind == "float" else f"{value} % 50"
    body = f"{kept} + {expression(inner, kind, 0)}"
    place.bodies[f"{name}({value}, {counter})"] = body
    place.lets.append(Let(name, "fold", place.variables, place))
    return f"fold({name}, {_leaf(plain, kind)}, {_leaf(plain, 'int')} % 4)"
