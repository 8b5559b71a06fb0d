"""Runs the text of an op's `map`, `scan` and `segment_reduce` steps in plain PyTorch, in float64.

Each float is a tensor of one element, a row is a list of them, and integers and bools are Python's.
So a value that nothing uses has no place in autograd's graph. That and the few places marked
"differs" are where the language departs from torch on purpose; docs/gradients.md lists them.
"""

from __future__ import annotations

import ast
import builtins
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

Names = dict[str, Any]
Written = dict[tuple[int, ...], Any]  # a tensor that a step writes, by place

_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.LShift: operator.lshift, ast.RShift: operator.rshift},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne},
    ast.USub: operator.neg,
    ast.Not: operator.not_,
}
_IN_TORCH = ("sqrt", "exp", "log", "tanh", "erf", "sigmoid", "log1p", "expm1", "sin", "cos")
_OF_A_FLOAT: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(torch, name) for name in _IN_TORCH},
    **{name: getattr(torch.nn.functional, name) for name in ("silu", "gelu", "softplus")},
}


def as_float(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)


def stacked(written: Written, shape: Sequence[int]) -> Tensor:
    """In the order of its entries. A number that is written where a row belongs fills it."""
    width = math.prod(shape) // len(written)
    rows = (value if isinstance(value, list) else [value] * width for value in written.values())
    return torch.stack([as_float(value) for row in rows for value in row]).view(*shape)


def _by_column(function: Callable[..., Any], *operands: Any) -> Any:
    """A number beside a row is spread over it."""
    rows = [operand for operand in operands if isinstance(operand, list)]
    if not rows:
        return function(*operands)
    spread = (o if isinstance(o, list) else [o] * len(rows[0]) for o in operands)
    return [function(*column) for column in zip(*spread, strict=True)]


def _alike(*values: Any) -> Sequence[Any]:
    return [*map(as_float, values)] if any(isinstance(v, Tensor) for v in values) else values


def _wrapped(value: int) -> int:
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


@cache
def _parsed(text: str) -> ast.expr:
    return ast.parse(text.strip(), mode="eval").body


@cache
def _spelling(tree: ast.expr) -> tuple[str, frozenset[str]]:
    return ast.dump(tree), frozenset(n.id for n in ast.walk(tree) if isinstance(n, ast.Name))


class Plain:
    """One call of an op. `sizes` has the names in its shapes.

    A `shaken` call rounds each inexact function otherwise, and takes the other of two zeros that
    tie. What that changes is no more certain in a kernel. `uniform` gives the call's random number
    for some integers.
    """

    def __init__(
        self,
        arguments: Names,
        sizes: Mapping[str, int],
        uniform: Callable[..., Tensor],
        shaken: bool,
    ) -> None:
        self.uniform = uniform
        self.names: Names = {**arguments, **sizes, "inf": math.inf}
        self.shaken = shaken
        self.lets: dict[str, tuple[list[str], str]] = {}
        self.values: dict[object, Any] = {}

    def run(self, entry: Mapping[str, Any]) -> dict[str, Written | Tensor]:
        """Its results, and then its mutable arguments."""
        for key, body in entry.get("let", {}).items():
            name, *parameters = re.findall(r"\w+", key)
            self.lets[name] = parameters, body
        for step in entry["steps"]:
            ((pattern, keys),) = step.items()
            self.values = {}
            steps = {"map": self._map, "scan": self._scan, "segment_reduce": self._segment_reduce}
            self.names |= self._update(keys) if "update" in keys else steps[pattern](keys)
        mutables = (name for name, arg in entry["args"].items() if arg.get("mutable"))
        return {name: self.names[name] for name in (*entry.get("returns", ()), *mutables)}

    # Steps

    def _iterations(self, loops: Sequence[str], local: Names) -> Iterator[Names]:
        if not loops:
            yield local
            return
        name, over = loops[0].split(" in ", 1)
        for inner in self._over(name, _parsed(over), local):
            yield from self._iterations(loops[1:], inner)

    def _over(self, name: str, tree: ast.expr, local: Names) -> Iterator[Names]:
        match tree:
            case ast.Call(func=ast.Name(id="distinct"), args=[vector]):
                keys = self.value(vector, local)
                span, local = keys.unique().tolist(), local | {f"keys of {name}": keys}
            case ast.Call(func=ast.Name(id="occurrences"), args=[ast.Name(id=value)]):
                span = (local[f"keys of {value}"] == local[value]).nonzero()[:, 0].tolist()
            case _:
                span = self.value(tree, local)
        for position, at in enumerate(range(span) if isinstance(span, int) else span):
            yield local | {name: at, f"position of {name}": position}

    def _store(self, entries: Mapping[str, str], local: Names, found: dict[str, Written]) -> None:
        for key, body in entries.items():
            target = _parsed(key)
            assert isinstance(target, ast.Subscript) and isinstance(target.value, ast.Name)
            written = found.setdefault(target.value.id, {})
            written[self._indices(target, local)] = self.value(_parsed(body), local)

    def _map(self, keys: Mapping[str, Any]) -> dict[str, Written]:
        found: dict[str, Written] = {}
        for local in self._iterations(keys["for"], {}):
            self._store(keys["write"], local, found)
        return found

    def _update(self, keys: Mapping[str, Any]) -> dict[str, Tensor]:
        found = {}
        for name, written in self._map({**keys, "write": keys["update"]}).items():
            old, places = self.names[name], torch.tensor([*written]).unbind(1)
            values = stacked(written, (len(written), *old.shape[len(places) :]))
            found[name] = old.index_put(places, values.to(old.dtype))
        return found

    def _scan(self, keys: Mapping[str, Any]) -> dict[str, Written]:
        def each(entries: Mapping[str, Any], local: Names) -> Names:
            return {name: self.value(_parsed(str(body)), local) for name, body in entries.items()}

        found: dict[str, Written] = {}
        for outer in self._iterations(keys["for"][:-1], {}):
            states, ordered = (
                each(keys["state"], outer),
                [*self._iterations(keys["for"][-1:], outer)],
            )
            for local in reversed(ordered) if keys.get("reverse") else ordered:
                following = states | each(keys["next"], local | states)
                self._store(keys["write"], local | states | {"next": following}, found)
                states = following
            self._store(keys["last"], outer | states, found)
        return found

    def _segment_reduce(self, keys: Mapping[str, Any]) -> dict[str, Written]:
        outer, inner = keys["for"]
        element, length = re.findall(r"(\w+) in \w+, (.+) at a time", inner)[0]
        found: dict[str, Written] = {name: {} for name in keys["write"]}
        end = 0
        for number, local in enumerate(self._iterations([outer], {})):
            start, end = end, end + self.value(_parsed(length), local)
            for how in ("sum", "min", "max"):
                for name, body in keys.get(how, {}).items():
                    terms = (
                        self.value(_parsed(body), local | {element: i}) for i in range(start, end)
                    )
                    local[name] = self._reduced(how, [*map(as_float, terms)])
            for name, body in keys["write"].items():
                found[name][number,] = self.value(_parsed(body), local)
        return found

    # Expressions

    def value(self, tree: ast.expr, local: Names) -> Any:
        """Differs: an expression that is written twice is one value, as if it had a name."""
        text, names = _spelling(tree)
        own = [local[name] for name in sorted(names & local.keys())]
        if not names.isdisjoint(self.lets):
            return self._computed(tree, local)
        key = (text, *(at if isinstance(at, int) else (id(at),) for at in own))
        if key not in self.values:  # which keeps a state alive, and so its id its own
            self.values[key] = self._computed(tree, local), own
        return self.values[key][0]

    def _computed(self, tree: ast.expr, local: Names) -> Any:
        def each(*trees: ast.expr) -> list[Any]:
            return [self.value(part, local) for part in trees]

        match tree:
            case ast.Name(id=name) if name in self.lets:
                return self.value(_parsed(self.lets[name][1]), local)
            case ast.Name() | ast.Constant():
                found = (self.names | local)[tree.id] if isinstance(tree, ast.Name) else tree.value
                return as_float(found) if isinstance(found, float) else found
            case ast.Subscript():
                return self._element(self.value(tree.value, local), self._indices(tree, local))
            case ast.UnaryOp(op=op, operand=operand):
                return _by_column(_OPERATORS[type(op)], *each(operand))
            case ast.BinOp(op=ast.Pow(), left=left, right=right):
                literal = isinstance(getattr(right, "operand", right), ast.Constant)
                exponent = ast.literal_eval(right) if literal else self.value(right, local)
                return _by_column(self._power, *each(left), exponent)
            case ast.Attribute(value=ast.Name(id="next"), attr=state):
                return local["next"][state]
            case ast.Attribute(value=matrix, attr="T"):
                return self.value(matrix, local).T
            case ast.BinOp(op=ast.MatMult(), left=left, right=right):
                row, entries = each(left, right)
                # Differs: one matmul would send a zero through each column that is not used.
                vector = torch.stack([*map(as_float, row)])
                return [self._inexact(vector @ column) for column in entries.unbind(1)]
            case ast.BinOp(op=op, left=left, right=right):
                return _by_column(
                    lambda *ab: _OPERATORS[type(op)](*_alike(*ab)), *each(left, right)
                )
            case ast.Compare(left=left, ops=ops, comparators=others):

                def chain(*sides: Any) -> bool:
                    pairs = zip(ops, sides, sides[1:], strict=False)
                    return all(_OPERATORS[type(op)](*_alike(a, b)) for op, a, b in pairs)

                return _by_column(chain, *each(left, *others))
            case ast.BoolOp(op=op, values=values):
                combine = all if isinstance(op, ast.And) else any
                return _by_column(lambda *tests: combine(tests), *each(*values))
            case ast.IfExp(test=test, body=body, orelse=orelse):
                # Differs: torch.where would send a zero down the other arm.
                if (
                    isinstance(holds := self.value(test, local), bool)
                    and "which" in _spelling(test)[1]
                ):
                    return self.value(body if holds else orelse, local)
                return _by_column(
                    lambda c, *ab: _alike(*ab)[0 if c else 1], holds, *each(body, orelse)
                )
            case ast.Call(func=ast.Name(id=name), args=[ast.GeneratorExp() as terms]):
                return self._generated(name, terms, local)
            case ast.Call(func=ast.Name(id="position"), args=[ast.Name(id=name)]):
                return local[f"position of {name}"]
            case ast.Call(func=ast.Name(id="fold"), args=[ast.Name(id=name), first, count]):
                (state, index), step = self.lets[name]
                total, times = each(first, count)
                for at in range(times):
                    total = self.value(_parsed(step), local | {state: total, index: at})
                return total
            case ast.Call(func=ast.Name(id=name), args=args):
                return self._called(name, *each(*args))
        raise NotImplementedError(ast.unparse(tree))

    def _indices(self, tree: ast.Subscript, local: Names) -> tuple[int, ...]:
        parts = tree.slice.elts if isinstance(tree.slice, ast.Tuple) else [tree.slice]
        return tuple(self.value(part, local) for part in parts)

    def _element(self, tensor: Tensor | Written, place: tuple[int, ...]) -> Any:
        if isinstance(tensor, dict):
            return tensor[place]
        found = tensor[place]
        if not found.is_floating_point():
            return found.tolist()
        return [*found.double().unbind()] if found.dim() else found.double()

    def _inexact(self, result: Tensor) -> Tensor:
        return result * (1 + 1e-13) if self.shaken and result.item() * 1024 % 1 else result

    def _power(self, base: Any, exponent: Any) -> Any:
        if isinstance(exponent, int) and 1 <= exponent <= 8:
            return base**exponent
        # Differs: where the power is flat in an operand, torch sends it a zero.
        a, b = as_float(base), exponent
        if isinstance(b, Tensor) and a == 0 <= b:
            b = b.detach()
        return self._inexact((a.detach() if b == 0 else a) ** b)

    def _dropout(self, value: Any, rate: Tensor, *integers: int) -> Any:
        """A row's column is one more integer."""
        if isinstance(value, list):
            return [self._dropout(own, rate, *integers, at) for at, own in enumerate(value)]
        masked = as_float(value) * (self.uniform(*integers) >= rate)
        return self._inexact(masked / (1 - rate) if rate < 1 else masked * 0.0)

    def _rounded(self, value: Any, model: Tensor, *integers: int) -> Any:
        """To the dtype that `z` had before it was widened. It has the slope 1, as a cast does."""
        if isinstance(value, list):
            return [self._rounded(own, model, *integers, at) for at, own in enumerate(value)]
        info, exact = torch.finfo(self.names["dtype of z"]), as_float(value)
        if info.bits > 16 or not exact.isfinite():
            return exact
        binade = 2.0 ** (int(exact.frexp().exponent) - 1)
        gap = max(binade, info.tiny, torch.finfo(torch.float32).tiny / info.eps) * info.eps
        steps = exact.detach() / gap
        chosen = steps.floor() + (self.uniform(*integers) < steps - steps.floor())
        return chosen * gap + (exact - exact.detach())

    def _reduced(self, how: str, terms: Sequence[Any]) -> Any:
        if how == "mean":  # differs: torch gives NaN for no terms
            return self._inexact(as_float(self._reduced("sum", terms)) / max(len(terms), 1))
        terms = _alike(*terms)
        if not any(isinstance(term, Tensor) for term in terms) and terms:
            return getattr(builtins, how)(terms)
        if not terms:  # differs: torch raises for an extreme of nothing
            return as_float({"sum": 0.0, "min": math.inf, "max": -math.inf}[how])
        if how == "sum":
            return self._inexact(torch.stack([*terms]).sum())
        # Differs: this is torch.max(dim), which picks one term. torch.maximum would share a tie.
        first = terms[int(getattr(torch, how)(torch.stack([*terms]), 0).indices)]
        ties = [term for term in terms if term == first == 0 and term.signbit() != first.signbit()]
        return ties[0] if self.shaken and ties and terms[2:] else first

    def _generated(self, how: str, tree: ast.GeneratorExp, local: Names) -> Any:
        (loop,) = tree.generators
        assert isinstance(loop.target, ast.Name)

        def of_column(*both: Any) -> Any:
            return self._reduced(
                how, [v for v, keep in zip(both[::2], both[1::2], strict=True) if keep]
            )

        terms_and_tests = []
        for inner in self._over(loop.target.id, loop.iter, local):
            tests = [self.value(test, inner) for test in loop.ifs]
            terms_and_tests += [self.value(tree.elt, inner), _by_column(lambda *t: all(t), *tests)]
        return _by_column(of_column, *terms_and_tests)

    def _called(self, name: str, *values: Any) -> Any:
        def start(table: Tensor, segment: int) -> int:
            is_lengths = table is self.names["lengths"]
            return int(table[:segment].sum() if is_lengths else table[segment])

        functions: dict[str, Callable[..., Any]] = {
            "dot": lambda a, b: self._reduced("sum", _by_column(operator.mul, a, b)),
            "uniform": lambda *integers: self.uniform(*integers).double(),
            "dropout": self._dropout,
            "round_randomly": self._rounded,
            "given": lambda value: value is not None,
            "len": len,
            "product": lambda sizes: reduce(operator.mul, sizes, 1),
            "range": range,
            "start": start,
            "segment": lambda table, at: range(start(table, at), start(table, at + 1)),
            "search": lambda table, key: int(torch.searchsorted(table, key, right=True)) - 1,
            "unsigned": lambda value: value % (1 << 64),
            "wrap": _wrapped,
            "overflows": lambda value: value != _wrapped(value),
            "muldiv": lambda a, b, divisor: a * b // divisor,
            "fits": lambda t, value: torch.iinfo(t.dtype).min <= value <= torch.iinfo(t.dtype).max,
        }
        by_column: dict[str, Callable[..., Any]] = {
            "abs": abs,
            "float": as_float,
            "approximate": as_float,
            "int": lambda x: int(x.trunc().item() if isinstance(x, Tensor) else x),
            "detach": lambda x: as_float(x).detach(),
            **dict.fromkeys(("min", "max"), lambda *ab: self._reduced(name, ab)),
            "relu": lambda x: as_float(x).relu(),
            **dict.fromkeys(_OF_A_FLOAT, lambda x: self._inexact(_OF_A_FLOAT[name](as_float(x)))),
        }
        if name in ("sum", "mean", "min", "max") and len(values) == 1:
            return self._reduced(name, values[0])
        return (
            functions[name](*values) if name in functions else _by_column(by_column[name], *values)
        )
