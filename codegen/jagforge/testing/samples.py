"""Draws valid calls of an op.

Sizes and scalars are drawn first, and each tensor then from its shape and its `holds`. What the
declarations cannot tell, such as a `require`, is met by running the interpreter and mending the
equality that it finds broken, or else by drawing again.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache
from itertools import accumulate, pairwise
from random import Random
from typing import Any

import torch

from ..ir import primitives as p
from ..ir.expr import Kind, walk
from ..ir.graph import KEY, Argument, Bind, Op
from ..ir.tensor import Contents, Tensor
from ..ir.traverse import exprs_in
from ..reference import Refusal, TooLarge, interpret
from ..reference.values import Names, evaluate, evaluate_shape
from .calls import Arguments
from .draws import probabilities
from .repairs import Repairs
from .updates import counters

MOST_ELEMENTS = 1 << 21
MOST_ITERATIONS = 1 << 15
_DRAWS, _REPAIRS = 400, 12
_FULL_DRAWS = 6  # after so many refusals the calls get smaller, as fewer checks can then fail
# Around the lanes of a vector, a warp and a tile, and with each kind of remainder.
_WIDTHS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 63, 64, 65, 100, 128, 131, 256, 523)


class NoSample(RuntimeError):
    """Random calls do not get past the op's checks."""


def sample(
    op: Op, seed: int, scale: int = 8, fixed: Mapping[str, Any] | None = None, busy: bool = False
) -> tuple[Arguments, list[Any]]:
    """A valid call with sizes up to `scale`, and its results.

    `fixed` gives the dtype of some tensor arguments, and the value of some flags and floats. In a
    `busy` call, every required tensor has elements. A key is always given.
    """
    random, reason = Random(f"{op.name} {seed} {scale}"), ""
    most_iterations = min(200 + 30 * scale, MOST_ITERATIONS)
    for failed in range(_DRAWS):
        if failed > _FULL_DRAWS:
            scale = max(scale // 2, min(scale, 5))
        draw = Draw(op, Random(random.random()), scale, fixed or {})
        for _ in range(_REPAIRS):
            try:
                arguments = draw.arguments()
            except (IndexError, TooLarge):  # a shape may index a list that was drawn too short
                break
            required = (arguments[arg.name] for arg in op.args if arg.type == "Tensor")
            if busy and not all(tensor.numel() for tensor in required):
                break
            try:
                return arguments, interpret(op, arguments, most_iterations)
            except Refusal as refusal:
                reason = str(refusal)
                if not draw.repairs.mend(refusal):
                    break
            except TooLarge:
                scale = max(scale * 2 // 3, min(scale, 8))
                break
    calls = "calls with elements in their tensors" if busy else "calls"
    raise NoSample(f"the op refuses all of {_DRAWS} random {calls}; the last got: {reason}")


@cache
def _row_sizes(op: Op) -> tuple[frozenset[str], frozenset[str]]:
    """The names in the widths of the rows that it computes on; and in any size but a first."""
    columns = (e for e in walk(*exprs_in(op.program)) if e.op is p.COLUMN)
    widths = frozenset[str]().union(*(column.stop.names for column in columns))
    floats = [tensor for tensor in op.tensor_args if widths and tensor.is_floating]
    inner = {name for tensor in floats for size in tensor.extents[1:] for name in size.names}
    tall = (t for t in op.tensor_args if t.extents[1:] or t.name in op.contents)
    counts = {name for tensor in tall for name in tensor.extents[0].names} - inner
    viewed = (size.names for tensor in floats for size in tensor.shape[1:])
    return widths - counts, widths.union(inner, *viewed) - counts


class Draw:
    """A `typical` draw has even bags, ordinary numbers and no optional arguments, for timing."""

    def __init__(
        self, op: Op, random: Random, scale: int, fixed: Mapping[str, Any], typical: bool = False
    ) -> None:
        self.typical = typical
        self.op = op
        self.random = random
        self.scale = scale
        self.fixed = fixed
        self.seed = random.random()
        self.names: Names = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self.repairs = Repairs(self.names, random)
        self.tensors = {tensor.name: tensor.in_parts or tensor for tensor in op.tensors.values()}
        self.absent = {
            arg.name
            for arg in op.stated_args
            if arg.optional and arg.name not in fixed and (typical or self.half())
        }
        self.sizes = [s for s in op.program if isinstance(s, Bind) and s.free]
        counts = [t.each.stop for t in self.tensors.values() if t.each] + [*op.lengths.values()]
        spread = (op.lengths[t.spread[1].value] for t in self.tensors.values() if t.spread)
        self.ranks = {name for count in spread for name in count.names}
        self.list_sizes = {name for count in counts for name in count.names}
        if not typical:
            self.draw_rows()

    def draw_rows(self) -> None:
        """The sizes within a row come first. The wider the rows, the fewer there are."""
        widths, inner = _row_sizes(self.op)
        free = [size.name for size in self.sizes if not size.each]
        free += [a.name for a in self.op.args if a.kind is Kind.INT and a.name not in self.absent]
        budget, elements = 4 * self.scale, 1
        for name in sorted(
            inner.intersection(free) - self.list_sizes, key=lambda n: (n in widths, n)
        ):
            if name not in widths:
                size = self.size(min(self.scale, 4) if self.half() else math.isqrt(self.scale))
            elif self.random.random() < 0.7:
                size = self.random.choice([w for w in _WIDTHS if w <= max(budget // elements, 4)])
            else:
                size = self.size(min(self.scale, 8))
            self.names[name] = max(size, self.op.contents.get(name, Contents()).low)
            elements *= max(size, 1)
        self.scale = min(self.scale, max(budget // elements, 5))

    def is_model(self, tensor: Tensor) -> bool:
        others = (t for t in self.op.tensor_args if t.like)
        return any(other.dtype_source.name == tensor.name for other in others)

    def half(self) -> bool:
        return self.random.random() < 0.5

    def size(self, most: int) -> int:
        """Small sizes, where the edge cases are, stay likely at any scale."""
        roll = self.random.random()
        if self.typical:
            return most
        if roll < 0.06:
            return 0
        return (
            round((most + 0.4) ** self.random.random())
            if roll < 0.6
            else self.random.randint(1, most)
        )

    def rank(self, name: str) -> int:
        """The length of a list that no size ties down."""
        if self.typical and name in self.names:
            return len(self.names[name])
        return Random(f"{self.seed} {name}").choice([0, 1, 1, 1, 2, 2, 3])

    def scalar(self, arg: Argument, most: int) -> Any:
        if arg.kind is Kind.BOOL:
            return self.fixed.get(arg.name, not self.typical and self.half())
        if arg.kind is Kind.FLOAT and arg.name in self.fixed:
            return self.fixed[arg.name]
        if arg.name in probabilities(self.op):
            inner = self.random.uniform(0.05, 0.7)
            return 0.1 if self.typical else self.random.choice([0.0, 0.0, 1.0, *[inner] * 17])
        if arg.kind is Kind.FLOAT:
            value = self.random.choice([0.0, 1.0, self.random.uniform(-4, 4)])
            least = self.op.contents.get(arg.name, Contents()).least
            return value if least is None or value >= least else least + abs(value)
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
            most = round(math.sqrt(self.scale)) + 1 if few else self.scale
            names[size.name] = self.size(3 if size.name in self.ranks else most)
        plain = (arg for arg in self.op.args if arg.name not in self.tensors)
        for arg in sorted(plain, key=lambda arg: arg.kind is Kind.INTS):  # a scalar may be a length
            if arg.name in self.absent:
                names[arg.name] = None
            elif arg.kind is Kind.INTS:
                length = self.op.lengths[arg.name]
                if length.op is not p.COUNT:
                    self.extend(arg.name, evaluate(length, names), arg)
                elif arg.name not in names:
                    self.extend(arg.name, self.rank(arg.name), arg)
            elif arg.name not in names:
                names[arg.name] = self.scalar(arg, self.scale)
        for size in self.sizes:
            if size.each:
                spread = self.op.lengths[size.name].op is p.COUNT
                count = self.rank(size.name) if spread else evaluate(size.each.stop, names)
                self.extend(size.name, count)
        for name in self.tensors:  # so that `given` can be asked in a shape
            names[name] = None if name in self.absent else True
        return {
            arg.name: self.tensor_argument(self.tensors[arg.name])
            if arg.name in self.tensors
            else torch.tensor(names[arg.name], dtype=self.random.choice([torch.int32, torch.int64]))
            if arg.on_host
            else names[arg.name]
            for arg in self.op.args
        }

    def tensor_argument(self, tensor: Tensor) -> Any:
        if tensor.name in self.absent:
            return None
        # Each has a generator of its own, so that mending one size leaves the others as they are.
        random = Random(f"{self.seed} {tensor.name}")
        if tensor.name == KEY:
            return torch.tensor([random.getrandbits(64) - (1 << 63)])
        choices = [getattr(torch, dtype.name) for dtype in tensor.dtypes]
        dtype = self.fixed.get(tensor.name, random.choice(choices))
        dtype = self.dtypes[tensor.name] = self.dtypes[tensor.like.name] if tensor.like else dtype
        if tensor.each is None:
            return self.overridden(tensor, self.item(tensor, dtype, self.names, random))
        items, alike = [], tensor.is_list and random.random() < 0.6  # as some steps need them
        elements = 0
        for index in range(evaluate(tensor.each.stop, self.names)):
            if tensor.is_list and not (alike or tensor.like or tensor.name in self.fixed):
                dtype = random.choice(choices)
            names = self.names | {tensor.each.name: index}
            items.append(self.item(tensor, dtype, names, random, alike))
            elements += items[-1].numel()
            self.allow(elements)
        if tensor.is_list:
            return items
        return torch.cat([torch.empty(0, dtype=dtype), *(item.view(-1) for item in items)])

    def allow(self, elements: int) -> None:
        """The limit is on an argument, so the items of a list share it."""
        if elements > MOST_ELEMENTS * (256 if self.typical else 1):
            raise TooLarge

    def overridden(self, tensor: Tensor, value: torch.Tensor) -> torch.Tensor:
        wanted = self.repairs.elements.get(tensor.name, {})
        if wanted and (count := value.numel()):
            most = torch.iinfo(value.dtype).max
            kept = {at: new for at, new in wanted.items() if at < count and abs(new) <= most}
            value.view(-1)[list(kept)] = torch.tensor(list(kept.values()), dtype=value.dtype)
        return value

    def item(
        self, tensor: Tensor, dtype: torch.dtype, names: Names, random: Random, alike: bool = False
    ) -> torch.Tensor:
        extents = tensor.shape if tensor.packed else tensor.extents
        shape = [max(size, 0) for size in evaluate_shape(extents, names)]
        if tensor.trailing and not self.typical:
            rows = Random(f"{self.seed} rows of {tensor.dtype_source.name}")
            if not (alike or tensor.like or self.is_model(tensor)):
                rows = random
            shape += rows.choice([[], [], [], [1], [3], [4], [8], [0], [2, 3], [33], [64]])
        elif tensor.flat and shape[0] % 2 == 0 and random.random() < 0.3:
            shape = [2, shape[0] // 2]
        count = math.prod(shape)
        self.allow(math.prod(max(size, 1) for size in shape))
        generator = torch.Generator().manual_seed(random.getrandbits(62))
        if dtype.is_floating_point or dtype.is_complex:
            wide = torch.complex128 if dtype.is_complex else torch.float64
            draw = torch.rand if self.typical else torch.randn
            floats = draw(shape, generator=generator, dtype=wide)
            if (least := self.op.contents.get(tensor.name, Contents()).least) is not None:
                floats = least + floats.abs() * max(abs(least), 1)
            return floats.to(dtype)
        if dtype is torch.bool or tensor.trailing or len(tensor.dtypes) > 8:
            high = 2 if dtype is torch.bool else random.choice([2, 1 << 62, 1 << 62])
            return torch.randint(high, shape, generator=generator).to(dtype)
        contents = self.op.contents.get(tensor.name, Contents())
        if self.typical and tensor.name in counters(self.op) and contents == Contents(contents.low):
            return torch.full(shape, max(contents.low, 0), dtype=dtype)  # as of an empty cache
        if self.typical:
            return _typical(contents, count, names, generator).to(dtype).view(shape)
        values = _integers(contents, count, torch.iinfo(dtype), names, random, self.scale)
        return torch.tensor(values, dtype=torch.int64).to(dtype).view(shape)


def _split(total: int, count: int, random: Random) -> list[int]:
    """`count` lengths with the given sum: even, skewed, or all in one."""
    power = random.choice([1, 1, 4, 40])
    weights = [*accumulate(random.random() ** power + 1e-12 for _ in range(count))]
    return [b - a for a, b in pairwise([0, *(round(w / weights[-1] * total) for w in weights)])]


def _typical(contents: Contents, count: int, names: Names, source: torch.Generator) -> torch.Tensor:
    if contents.bound is not None:
        bound = max(evaluate(contents.bound, names), 1)
        if bound == count:
            return torch.randperm(count, generator=source)
        return torch.randint(bound, (count,), generator=source)
    if contents.starts is None and not contents.ascending:
        return torch.randint(1 << 20, (count,), generator=source).clamp(min=contents.low)
    total = 10 * count if contents.limit is None else max(evaluate(contents.limit, names), 0)
    ends = torch.rand(count + (not contents.ascending), generator=source).double().cumsum(0)
    ends = ((ends - ends[:1]) / (ends[-1:] - ends[:1]) * total).nan_to_num().round().long()
    return ends if contents.ascending else ends.diff()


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
            else min(max(evaluate(contents.limit, names), 0), MOST_ELEMENTS)
        )
        total = most if contents.total or random.random() < 0.6 else random.randint(0, most)
        if not contents.ascending:
            return _split(total, count, random)
        if not contents.from_zero and random.random() < 0.3:
            return [*accumulate(_split(total, count, random))]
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
