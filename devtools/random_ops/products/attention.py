"""Random steps in which each query `i` meets some keys `j`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from .draft import NO_HEAD, Head, ProductDraft, Side


@dataclass(frozen=True)
class _Pairs:
    op: ProductDraft
    queries: Side
    keys: Side
    head: Head = NO_HEAD
    key_head: Head = NO_HEAD

    @property
    def diagonal(self) -> str:
        """The key that lies at the query's own place."""
        queries, keys = self.queries, self.keys
        if queries.var == "b":  # it comes after all of them
            return f"max({keys.end} - 1, {keys.first})"
        return (
            queries.var if queries.first == keys.first else f"({keys.first} + {queries.position})"
        )

    def product(self) -> str:
        op, width = self.op, self.op.pick(["D", "D", "D", "E"])
        if op.chance(0.12):
            query = op.element("q", self.queries, self.head, width)
            key = op.element("k", self.keys, self.key_head, width)
            return f"sum({query[:-1]}, d] * {key[:-1]}, d] for d in {width})"
        rows = (
            op.row("q", self.queries, self.head, width),
            op.row("k", self.keys, self.key_head, width),
        )
        return op.pick(["dot({0}, {1})"] * 4 + ["dot({1}, {0})", "sum({0} * {1})"]).format(*rows)

    def bias(self) -> str:
        op, distance = self.op, f"{self.diagonal} - j"
        index = op.pick(
            [
                f"min(max({distance}, 0), P - 1)",
                f"min(abs({distance}), P - 1)",
                f"({distance}) % P",
                f"max(min({distance} + P // 2, P - 1), 0)",
            ]
        )
        head = self.head if op.chance(0.5) else NO_HEAD
        return f"{op.floats('bias', *head.size, 'P')}[{', '.join((*head.index, index))}]"

    def number(self) -> str:
        """Of the query, of the key, or of both."""
        op = self.op
        forms: list[Callable[[], str]] = [
            self.bias,
            self.bias,
            lambda: op.element("weight", self.queries, op.pick([self.head, NO_HEAD])),
            lambda: op.element("weight", self.keys, op.pick([self.key_head, NO_HEAD])),
            lambda: f"(0.02 * (j - {self.diagonal}))",
            lambda: op.argument("scale", {"type": "float"}),
            lambda: f"(0.25 * {self.product()})",
        ]
        return op.pick(forms)()

    def score(self) -> str:
        op = self.op
        score = op.named("product", f"0.25 * {self.product()}", "j")
        score = f"({score} + {self.number()})" if op.chance(0.4) else score
        others, tests = [self.number(), score], [self.exact_test()]
        return op.named(
            "score", op.elementwise(score, others, op.pick([0, 0, 1, 1, 2]), tests), "j"
        )

    def exact_test(self) -> str:
        op, queries, keys, own = self.op, self.queries, self.keys, self.diagonal

        def ids(holds: str) -> tuple[str, ...]:
            return tuple(f"{op.integers('ids', s.size, holds)}[{s.var}]" for s in (queries, keys))

        def targets() -> str:
            return f"{op.integers('targets', queries.size, 'index below 9')}[{queries.var}]"

        forms: list[Callable[[], str]] = [
            lambda: op.pick(["j <= {}", "j <= {}", "j < {}", "j >= {}", "j != {}"]).format(own),
            lambda: op.pick(["{} - j <= {}", "abs({} - j) < {}", "0 <= {} - j <= {}"]).format(
                own, op.window()
            ),
            lambda: f"({op.window()} == 0 or {own} - j < W)",
            lambda: f"{keys.position} < {op.window()}",
            lambda: f"{queries.position} // max({op.window()}, 1) == {keys.position} // max(W, 1)",
            lambda: f"({own} - j) % 3 == 0",
            lambda: f"j < {keys.end} - {targets()}",
            lambda: op.pick(["{} == {}", "{} != {}"]).format(*ids("index below 3")),
            lambda: op.pick(["{} == {}", "{} >= {}", "{} - {} <= 1"]).format(
                *ids("ascending within 4")
            ),
            lambda: "{}[{}]".format(
                *op.pick([(op.flags(s.size), s.var) for s in (queries, keys, keys)])
            ),
            lambda: f"{op.flags(queries.size, keys.size)}[{queries.var}, j]",
            lambda: f"{op.element('weight', keys, NO_HEAD)} > -0.5",
        ]
        return f"({op.pick(forms)()})"

    def mask(self, score: str) -> str:
        op = self.op
        if op.chance(0.15):
            return op.pick(
                [
                    f"{score} > 0.1",
                    f"{self.product()} < 0.5",
                    f"{self.exact_test()} and {score} > -0.3",
                ]
            )
        form = op.pick(["{}"] * 4 + ["{} and {}", "{} or {}", "not {}", "{} or {} and {}"])
        return form.format(*(self.exact_test() for _ in range(form.count("{}"))))

    def span(self) -> str:
        op, first, end, own = self.op, self.keys.first, self.keys.end, self.diagonal

        def up_to(stop: str) -> str:
            return (
                stop if own == self.queries.var and self.keys.size == "N" else f"min({stop}, {end})"
            )

        def loaded() -> str:
            return (
                f"{op.integers('reach', self.queries.size, 'index below 70')}[{self.queries.var}]"
            )

        forms: list[Callable[[], str]] = [
            lambda: f"{first}, {up_to(f'{own} + 1')}",
            lambda: f"{first}, {up_to(f'{own} + 1')}",
            lambda: f"{first}, {up_to(own)}",
            lambda: f"{own}{op.pick(['', ' + 1'])}, {end}",
            lambda: f"max({first}, {own} - {op.window()}), {up_to(f'{own} + 1')}",
            lambda: f"max({first}, {own} - {op.window()}), min({own} + W + 1, {end})",
            lambda: f"{first}, min({first} + {op.window()}, {end})",
            lambda: f"max({first}, {own} - {loaded()}), min({own} + {loaded()}, {end})",
        ]
        return self.keys.span if op.chance(0.45) else f"range({op.pick(forms)()})"

    def clauses(self, score: str) -> str:
        mask = self.op.named("valid", self.mask(score), "j") if self.op.chance(0.5) else ""
        return f"for j in {self.span()}" + (f" if {mask}" if mask else "")


def _pairs(op: ProductDraft) -> _Pairs:
    if op.chance(0.1):  # one query against each bag
        op.loops.append("b in B")
        queries, keys = Side("b", "B", "b", "b + 1", "B"), op.bags("j", "M")
    else:
        in_bags = op.chance(0.85)
        queries = op.outer_rows(in_bags)
        keys = replace(queries, var="j")
        if op.chance(0.3):
            keys = (
                op.bags("j", "M") if in_bags and op.chance(0.8) else Side("j", "M", "0", "M", "M")
            )
    head = key_head = op.heads(0.55)
    if head.index and op.chance(0.4):
        grouped = [Head(("h // 2",), ("(H + 1) // 2",)), Head(("h % 2",), ("2",)), NO_HEAD]
        key_head = op.pick([grouped[0], *grouped])
    return _Pairs(op, queries, keys, head, key_head)


def _softmax(op: ProductDraft, score: str, clauses: str) -> tuple[str, str, str]:
    """The weight of a key, their sum, and the number that was taken from the scores."""
    top = op.named("top", op.pick(["detach({})"] * 3 + ["{}"]).format(f"max({score} {clauses})"))
    weight = f"exp({score} - {top})"
    return weight, op.named("mass", f"sum({weight} {clauses})"), top


def attention(op: ProductDraft) -> None:
    pairs = _pairs(op)
    score = pairs.score()
    clauses = pairs.clauses(score)
    weight, mass, top = _softmax(op, score, clauses)
    queries, head = pairs.queries, pairs.head
    integers = (queries.var, *head.index, "j")
    share, kept = (op.dropped(own, *integers) for own in (f"{weight} / {mass}", score))
    for _ in range(op.pick([1, 1, 1, 1, 2])):
        width = op.pick(["D", "E", "E"])
        value = op.row("v", pairs.keys, pairs.key_head, width)
        second = f"sum({pairs.number()} * {value} {pairs.clauses(score)})"
        rows = [
            *[f"sum({kept} * {value} {clauses})"] * 3,
            *[f"sum({share} * {value} {clauses})"] * 3,
            f"sum({weight} * {value} {clauses}) / max({mass}, 0.5)",
            f"sum({value} * {score} / 4.0 {clauses}) + {second}",
            f"sum(({score} if {pairs.exact_test()} else 0.0) * {value} {clauses})",
        ]
        numbers = [
            f"max(max({score} {clauses}), -9.0)",
            f"min(min({score} {clauses}), 9.0)",
            f"max({top}, -9.0) + log(max({mass}, 0.5))",
            f"sum({score} {clauses})",
        ]
        last = () if op.chance(0.2) else (width,)
        result = op.named("result", op.pick(rows if last else numbers))
        own = op.element("gate", queries, head, *last)
        result = op.elementwise(result, [own], op.pick([0, 0, 0, 1]))
        op.write((queries.var, *head.index), (queries.size, *head.size, *last), result)


def late_interaction(op: ProductDraft) -> None:
    """A number for each bag: the sum, over its queries, of each one's best score."""
    op.loops.append("b in B")
    pairs = _Pairs(op, op.bags("i", "N"), op.bags("j", "M"))
    score = pairs.product()
    best = f"max(max({score} {pairs.clauses(score)}), -9.0)"
    op.write(("b",), ("B",), f"sum({best} for i in {pairs.queries.span})")
