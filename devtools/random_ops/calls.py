"""Valid and broken calls of a random op, each with what the interpreter makes of it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from typing import Any

from torch import Tensor

from jagforge.ir.graph import Op
from jagforge.reference import Refusal, TooLarge
from jagforge.testing.breakage import broken
from jagforge.testing.calls import Arguments, call_source, tensors_in
from jagforge.testing.compare import Mismatch, verdict
from jagforge.testing.samples import Draw

from .draft import SIZES, WIDTHS

_DRAWS, _REPAIRS = 12, 5
_MOST_ITERATIONS = 1500
_WIDE = (8, 15, 16, 17, 32, 33, 64, 70, 130)  # around the sizes of vectors and of warps
_LONG = (70, 130, 300, 1100)


@dataclass(frozen=True)
class Call:
    arguments: Arguments
    expected: list[Any] | Refusal

    @property
    def valid(self) -> bool:
        return not isinstance(self.expected, Refusal)

    @property
    def busy(self) -> bool:
        """Whether it is valid, and all of its tensors and some result have elements."""
        full = all(tensor.numel() for tensor in tensors_in(self.arguments))
        return self.valid and full and any(t.numel() for t in tensors_in(self.expected))

    def refute(self, op: Op, problem: str) -> None:
        """Raises `Mismatch` unless the problem is empty."""
        if problem:
            raise Mismatch(f"{problem}\nin the call\n{call_source(op.name, self.arguments)}")


def attempts(
    op: Op,
    random: Random,
    sizes: Mapping[str, int],
    dtypes: Mapping[str, Any],
    most_iterations: int = _MOST_ITERATIONS,
) -> Iterator[Call]:
    """Calls that are meant to be valid. Of a draw that is refused, the next one is a repair."""
    own = {name: size for name, size in sizes.items() if name not in op.tensors}
    for _ in range(_DRAWS):
        draw = Draw(op, Random(random.random()), 6, dtypes)
        draw.names.update(own)
        for _ in range(_REPAIRS):
            try:
                arguments = draw.arguments()
                expected = verdict(op, arguments, most_iterations)
            except TooLarge:
                break
            yield Call(arguments, expected)
            if not isinstance(expected, Refusal) or not draw.repairs.mend(expected):
                break


def busy_call(op: Op, random: Random, dtypes: Mapping[str, Any]) -> Call | None:
    return next((call for call in attempts(op, random, {}, dtypes) if call.busy), None)


def _valid_call(op: Op, random: Random, sizes: Mapping[str, int]) -> Iterator[Call]:
    """With the first call on the way to it that is refused."""
    for number, call in enumerate(attempts(op, random, sizes, {})):
        if call.valid or number == 0:
            yield call
        if call.valid or number == _REPAIRS:
            return


def calls(op: Op, random: Random, large: bool) -> Iterator[Call]:
    """With `large`, also calls that fill vectors, tiles and several threads."""
    yield from _valid_call(op, random, {})
    yield from _valid_call(op, random, {random.choice([*SIZES, *WIDTHS]): 0})
    for _ in range(2 if large else 1):
        if busy := busy_call(op, random, {}):
            yield busy
            yield from _extreme_call(op, busy.arguments, random)
            yield from _broken_calls(op, busy.arguments, random, 6 if large else 3)
    if not large:
        return
    for _ in range(3):
        yield from _valid_call(op, random, {width: random.choice(_WIDE) for width in WIDTHS})
    for size in SIZES:
        yield from _valid_call(op, random, {size: random.choice(_LONG)})


def _extreme_call(op: Op, valid: Arguments, random: Random) -> Iterator[Call]:
    """One floating tensor gets a NaN, an infinity or many ties."""
    tensors = {name: value for name, value in valid.items() if isinstance(value, Tensor)}
    floats = [name for name, t in tensors.items() if t.is_floating_point() and t.itemsize > 1]
    if floats:
        changed = tensors[name := random.choice(floats)].round()
        value = random.choice([math.nan, math.inf, -math.inf, 0.0])
        changed.view(-1)[random.randrange(changed.numel())] = value
        with suppress(TooLarge):
            yield Call(valid | {name: changed}, verdict(op, valid | {name: changed}))


def _broken_calls(op: Op, valid: Arguments, random: Random, count: int) -> Iterator[Call]:
    for _ in range(count):
        arguments = broken(valid, random)
        # The interpreter computes rows in doubles, so it does not overflow where float32 does.
        if not any(isinstance(v, float) and 1e30 < abs(v) < 1e308 for v in arguments.values()):
            with suppress(TooLarge):
                yield Call(arguments, verdict(op, arguments, _MOST_ITERATIONS))
