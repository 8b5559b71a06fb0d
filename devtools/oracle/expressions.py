"""The expressions to try.

`{x}` and `{y}` stand for floats of one dtype, `{z}` for one of any other, `{m}` for a bool, and
`{t}` for an element of a temporary. Each is a number or a row, as the case says. `square` is a
matrix. In a scan, `h` is a state like `{x}`, and `g` one that is a number. In an update, `i` is
each distinct entry of `picks`.
"""

from __future__ import annotations

from random import Random

# Without gelu, whose tail has more digits than torch's, which a random expression could bring out.
_FUNCTIONS = (
    *("sqrt", "exp", "log", "tanh", "erf", "sigmoid", "abs", "detach", "float"),
    *("relu", "silu", "softplus", "log1p", "expm1", "sin", "cos"),
)
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_CONSTANTS = ("0.0", "-0.0", "1.0", "-1.0", "2.0", "0.5", "inf", "-inf", "0", "2", "scale")

ON_FLOATS = (
    *(f"{{x}} {symbol} {{y}}" for symbol in ("+", "-", "*", "/", "**")),
    *(
        "-{x}",
        "{x} ** 2",
        "{x} ** 3",
        "{x} ** -1",
        "{x} ** 0.5",
        "{x} ** -0.5",
        "{x} ** 1.5",
        "2.0 ** {x}",
    ),
    *(f"{name}({{x}})" for name in (*_FUNCTIONS, "gelu")),
    "softplus({x} * 10)",
    *(
        f"{name}({a}, {b})"
        for name in ("min", "max")
        for a, b in (("{x}", "{y}"), ("{x}", "0.0"), ("0.0", "{x}"))
    ),
    *(f"{{x}} if {{x}} {symbol} {{y}} else -{{y}}" for symbol in _COMPARISONS),
    "{x} if not 0 < {x} < {y} else {y}",
    "{x} if {x} > 0 and {y} > 0 or {m} else {y}",
    *("{x} * {m}", "{x} + ({y} > 0)", "{x} / float({m})", "{x} * {z}", "{x} * ids[i] + scale"),
    "{x} * approximate(ids[i] * scale)",
)
ON_ROWS = (
    *("sum({x})", "min({x})", "max({x})", "dot({x}, {y})", "sum({m}) * {x}"),
    "round_randomly({x}, z, i)",
    *("mean({x})", "{x} @ square", "relu({x}) @ square.T"),
    "{x} / sqrt(dot({x}, {x})) if dot({x}, {x}) > 0 else 0.0",
)
OVER_BAGS = (
    *(f"{name}({{x}} for i in bag)" for name in ("sum", "min", "max")),
    *(f"{name}(log({{x}}) for i in bag if {{y}} > 0)" for name in ("sum", "min", "max")),
    *("mean({x} for i in bag)", "mean(log({x}) for i in bag if {y} > 0)"),
    "sum({x} * position(i) for i in segment(lengths, b)) / len(bag)",
    "sum({x} for i in range(start(lengths, b), N))",
)
# The next value of `h`.
ON_STATES = (
    "h * {x} + {y}",
    "tanh(h @ square + {x}) * g + (h @ square.T) / 4",
    "dropout(max(h, {x}), 0.25, i) if {m} else mean(h) * uniform(i, b)",
)
GROUP_SUM = "sum(y[j] for j in occurrences(i))"
ON_TABLES = (
    f"{{x}} - {GROUP_SUM}",
    "x[N - 1 - i] * position(i) + max(z[j] * position(j) for j in occurrences(i))",
    "mean(x[r] for r in distinct(picks)) if {m} else {x}",
)
ON_INTEGERS = (
    *(f"ids[i] {symbol} (d - 20)" for symbol in ("+", "-", "*", "//", "%", "&", "|", "^")),
    *("ids[i] << d", "ids[i] >> d", "-ids[i]", "abs(ids[i])", "ids[i] ** 3"),
    *("min(ids[i], d)", "max(ids[i], d)", "int(ids[i] / 2.0)", "int({m}) + {m} * 2"),
    *(
        "int(unsigned(ids[i] + d) >> 60)",
        "wrap(ids[i] * 4611686018427387905) >> 40",
        "int(muldiv(i, d, 3))",
    ),
    *("int(overflows(ids[i] * 4611686018427387904))", "int(fits(ids, ids[i] << 30))"),
    *("search(offsets, i)", "sum(sizes) + product(sizes) + len(sizes)", "int(given(absent))"),
    "fold(halved, {x}, 3)",
)


def random_expression(random: Random, leaves: tuple[str, ...], rows: bool, depth: int = 3) -> str:
    """A float that reads the first of the leaves, and so is a row if those are."""

    def number(depth: int) -> str:
        roll = random.random()
        if roll < 0.25:
            return random.choice([*_CONSTANTS, "ids[i]"])
        if roll < 0.4 and rows and depth:
            how = random.choice(["sum", "min", "max", "dot"])
            return f"{how}({', '.join(value(depth - 1) for _ in range(1 + (how == 'dot')))})"
        return value(depth)

    def test(depth: int) -> str:
        roll = random.random()
        if roll < 0.2 and depth:
            return f"({test(depth - 1)} {random.choice(['and', 'or', 'and not'])} {test(0)})"
        if roll < 0.35:
            return "{m}"
        return f"({value(depth)} {random.choice(_COMPARISONS)} {number(0)})"

    def value(depth: int) -> str:
        roll, below = random.random(), depth - 1
        if depth == 0 or roll < 0.08:
            return random.choice(leaves)
        if roll < 0.33:
            return f"{random.choice([*_FUNCTIONS, '-'])}({value(below)})"
        if roll < 0.38:
            return f"({value(below)} * {test(0)})"
        a, b = random.sample([value(below), number(below)], 2)
        if roll < 0.7:
            return f"({a} {random.choice('+-*/')} {b})"
        if roll < 0.76:
            return f"(({a}) ** {b})"
        if roll < 0.88:
            return f"{random.choice(['min', 'max'])}({a}, {b})"
        return f"({a} if {test(below)} else {b})"

    while leaves[0] not in (found := value(depth)):
        pass
    return found
