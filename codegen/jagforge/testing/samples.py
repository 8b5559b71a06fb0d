"""Draws valid calls of an op.

Sizes and scalars are drawn first, and each tensor then from its shape and its `holds`. What the
declarations cannot tell, such as a `require`, is met by running the interpreter and mending the
equality that it finds broken, or else by drawing again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from random import Random
from typing import Any

import torch

from .. import expr as ex
from ..expr import Expr, Kind
from ..model import Argument, Bind, Contents, Op, Tensor
from ..reference import Refusal, TooLarge, interpret
from ..reference.values import Names, evaluate

Arguments = dict[str, Any]

MOST_ELEMENTS = 1 << 21
_DRAWS, _REPAIRS = 400, 12


class NoSample(RuntimeError):
    """Random calls do not get past the op's checks."""


def sample(
    op: Op, seed: int, scale: int = 8, fixed: Mapping[str, Any] | None = None
) -> tuple[Arguments, list[Any]]:
    """A valid call with sizes up to `scale`, and its results.

    `fixed` gives the dtype of some tensor arguments and the value of some flags.
    """
    random, reason = Random(f"{op.name} {seed} {scale}"), ""
    for _ in range(_DRAWS):
        draw = _Draw(op, Random(random.random()), scale, fixed or {})
        for _ in range(_REPAIRS):
            try:
                arguments = draw.arguments()
                return arguments, interpret(op, arguments, MOST_ELEMENTS)
            except Refusal as refusal:
                reason = str(refusal)
                if not draw.mend(refusal):
                    break
            except TooLarge:
                break
    raise NoSample(f"no valid call of {op.name} in {_DRAWS} tries; the last got: {reason}")


class _Draw:
    def __init__(self, op: Op, random: Random, scale: int, fixed: Mapping[str, Any]) -> None:
        self.op = op
        self.random = random
        self.scale = scale
        self.fixed = fixed
        self.seed = random.random()
        self.names: Names = {}
        self.overrides: dict[str, dict[int, int]] = {}
        self.tensors = {tensor.name: tensor for tensor in op.tensors.values()}
        self.absent = {
            arg.name for arg in op.args if arg.optional and arg.name not in fixed and self.half()
        }
        self.sizes = [s for s in op.program if isinstance(s, Bind) and not s.name.endswith("_")]
        counts = [t.each.count for t in self.tensors.values() if t.each] + [*op.lengths.values()]
        self.list_sizes = {name for count in counts for name in count.names}

    def half(self) -> bool:
        return self.random.random() < 0.5

    def size(self, most: int) -> int:
        """Small sizes, where the edge cases are, stay likely at any scale."""
        roll = self.random.random()
        if roll < 0.06:
            return 0
        return (
            round((most + 0.4) ** self.random.random())
            if roll < 0.6
            else self.random.randint(1, most)
        )

    def scalar(self, arg: Argument, most: int) -> Any:
        if arg.kind is Kind.BOOL:
            return self.fixed.get(arg.name, self.half())
        if arg.kind is Kind.FLOAT:
            return self.random.choice([0.0, 1.0, self.random.uniform(-4, 4)])
        return max(self.op.contents.get(arg.name, Contents()).low, self.size(most))

    def extend(self, name: str, count: int, arg: Argument | None = None) -> None:
        """Give a list its length, keeping the entries that it has."""
        most = max(self.scale // max(count, 1), round(math.sqrt(self.scale)), 4)
        values = self.names.setdefault(name, [])
        del values[count:]
        while len(values) < count:
            values.append(self.scalar(arg, most) if arg else self.size(most))

    def arguments(self) -> Arguments:
        names = self.names
        for size in (size for size in self.sizes if not size.each and size.name not in names):
            few = size.name in self.list_sizes
            names[size.name] = self.size(round(math.sqrt(self.scale)) + 1 if few else self.scale)
        for arg in (arg for arg in self.op.args if arg.name not in self.tensors):
            if arg.name in self.absent:
                names[arg.name] = None
            elif arg.kind is Kind.INTS:
                length = self.op.lengths[arg.name]
                free = length.op == "count"
                self.extend(arg.name, 3 if free else evaluate(length, names), arg)
            elif arg.name not in names:
                names[arg.name] = self.scalar(arg, self.scale)
        for size in self.sizes:
            if size.each:
                self.extend(size.name, evaluate(size.each.count, names))
        for name in self.tensors:  # so that `given` can be asked in a shape
            names[name] = None if name in self.absent else True
        return {
            arg.name: self.tensor_argument(self.tensors[arg.name])
            if arg.name in self.tensors
            else names[arg.name]
            for arg in self.op.args
        }

    def tensor_argument(self, tensor: Tensor) -> Any:
        if tensor.name in self.absent:
            return None
        # Each has a generator of its own, so that mending one size leaves the others as they are.
        random = Random(f"{self.seed} {tensor.name}")
        choices = [getattr(torch, dtype.name) for dtype in tensor.dtypes]
        dtype = self.fixed.get(tensor.name, random.choice(choices))
        if tensor.each is None:
            return self.overridden(tensor, self.item(tensor, dtype, self.names, random))
        items = []
        for index in range(evaluate(tensor.each.count, self.names)):
            if tensor.is_list and tensor.name not in self.fixed:
                dtype = random.choice(choices)
            items.append(self.item(tensor, dtype, self.names | {tensor.each.name: index}, random))
        if tensor.is_list:
            return items
        return torch.cat([torch.empty(0, dtype=dtype), *(item.view(-1) for item in items)])

    def overridden(self, tensor: Tensor, value: torch.Tensor) -> torch.Tensor:
        for position, element in self.overrides.get(tensor.name, {}).items():
            if position < value.numel() and abs(element) <= torch.iinfo(value.dtype).max:
                value.view(-1)[position] = element
        return value

    def item(
        self, tensor: Tensor, dtype: torch.dtype, names: Names, random: Random
    ) -> torch.Tensor:
        shape = [max(evaluate(size, names), 0) for size in tensor.shape]
        if tensor.trailing:
            shape += random.choice([[], [], [], [1], [3], [4], [8], [0], [2, 3], [33], [64]])
        elif tensor.flat and shape[0] % 2 == 0 and random.random() < 0.3:
            shape = [2, shape[0] // 2]
        count = math.prod(shape)
        if count > MOST_ELEMENTS:
            raise TooLarge
        generator = torch.Generator().manual_seed(random.getrandbits(62))
        if dtype.is_floating_point or dtype.is_complex:
            wide = torch.complex128 if dtype.is_complex else torch.float64
            return torch.randn(shape, generator=generator, dtype=wide).to(dtype)
        if dtype is torch.bool or tensor.trailing or len(tensor.dtypes) > 8:
            high = 2 if dtype is torch.bool else 1 << 62
            return torch.randint(high, shape, generator=generator).to(dtype)
        contents = self.op.contents.get(tensor.name, Contents())
        values = _integers(contents, count, torch.iinfo(dtype), names, random, self.scale)
        return torch.tensor(values, dtype=torch.int64).to(dtype).view(shape)

    def mend(self, refusal: Refusal) -> bool:
        """Change one free value so that an equality in the failed check holds."""
        options = list(_repairs(refusal.guard.args[1].bare, refusal.names)) if refusal.guard else []
        self.random.shuffle(options)
        return any(self.assign(place, value, refusal.names) for place, value in options)

    def assign(self, place: Expr, value: int, names: Names) -> bool:
        while place.op in ("unwrap", "convert", "if"):
            first = place.op != "if" or evaluate(place.args[0], names)
            place = place.args[(place.op == "if") + (not first)]
        if place.op == "name" and isinstance(self.names.get(place.value), int):
            self.names[place.value] = value
            return value >= 0
        if place.op == "load" and place.args[0].op == "name":
            name, index = place.args[0].value, evaluate(place.args[1], names)
            if isinstance(self.names.get(name), list):  # the other entries likely need it too
                self.names[name][index:] = [value] * len(self.names[name][index:])
                return True
            if name in self.tensors:
                count = len(names[name].elements)
                entries = {k: value * self.random.randint(1, 3) for k in range(index + 1, count)}
                self.overrides.setdefault(name, {}).update({**entries, index: value})
                return True
        return False


def _repairs(condition: Expr, names: Names) -> Iterator[tuple[Expr, int]]:
    """Places, each with a value that would make a part of a false condition true."""
    if condition.op == "if":
        yield from _repairs(condition.args[1 if evaluate(condition.args[0], names) else 2], names)
    elif condition.op == "or":
        for part in condition.args:
            yield from _repairs(part, names)
    elif condition.op == "and":
        yield from _repairs(condition.args[bool(evaluate(condition.args[0], names))], names)
    elif condition.op in ("eq", "le", "ge", "gt") and condition.args[0].kind in ex.INTEGERS:
        a, b = condition.args
        if a.op == "mod" and condition.op == "eq":
            value, step = (evaluate(side, names) for side in a.args)
            yield a.args[0], (abs(value) % (1 << 12) // (step or 1) + 1) * step
        else:
            yield a, evaluate(b, names) + (condition.op == "gt")
            yield b, evaluate(a, names) - (condition.op == "gt")


def _split(total: int, count: int, random: Random) -> list[int]:
    """`count` lengths with the given sum: even, skewed, or all in one."""
    power = random.choice([1, 1, 4, 40])
    weights = [*accumulate(random.random() ** power + 1e-12 for _ in range(count))]
    return [b - a for a, b in pairwise([0, *(round(w / weights[-1] * total) for w in weights)])]


def _integers(
    contents: Contents, count: int, limits: torch.iinfo, names: Names, random: Random, scale: int
) -> list[int]:
    if contents.bound is not None:
        bound, style = evaluate(contents.bound, names), random.random()
        if count <= bound and style < 0.6:
            return random.sample(range(bound), count)
        hot = random.randrange(max(bound, 1))
        share = 0.9 if style > 0.85 else 0
        return [
            hot if random.random() < share else random.randrange(max(bound, 1))
            for _ in range(count)
        ]
    if contents.starts is not None or contents.ascending:
        most = (
            random.choice([scale, 4 * scale])
            if contents.limit is None
            else evaluate(contents.limit, names)
        )
        total = most if contents.total or random.random() < 0.6 else random.randint(0, most)
        if not contents.ascending:
            return _split(total, count, random)
        return [0, *accumulate(_split(total, max(count - 1, 0), random))][:count]
    low = max(contents.low, limits.min)
    most = min(random.choice([3, scale, scale, 8 * scale, 1 << 20, limits.max]), limits.max)
    edges = [low, limits.max, max(low, -1), max(low, 0)] if random.random() < 0.3 else []
    return [
        random.choice(edges)
        if edges and random.random() < 0.2
        else max(low, random.randint(0, most))
        for _ in range(count)
    ]
