"""Calls of a product whose sizes cross the edges of tiles, vectors and blocks of registers.

The interpreter is slow, so the rows are many or wide, but not both. Gradients are held to the
interpreter's, element by element, which also tells whether a NaN has left its own pairs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from random import Random

import torch
from torch import Tensor

from jagforge.ir.graph import Op, Spec
from jagforge.reference import TooLarge
from jagforge.reference.gradients import gradients
from jagforge.testing.calls import Arguments, changed
from jagforge.testing.compare import Kernels, moved, verdict
from jagforge.testing.large_calls import settable
from jagforge.testing.samples import MOST_ITERATIONS

from ..calls import Call, attempts
from .draft import ROWS, WIDTHS

# Tiles have 48 to 96 rows and 64 keys, vectors 8 or 16 columns, and blocks of registers 6 rows.
_MANY = (49, 64, 65, 96, 97, 103, 129)
_FEW = (5, 6, 7, 13)
_WIDE = (8, 9, 15, 16, 17, 31, 33, 48, 64, 65, 97, 130)
# In which every product has terms, and finite differences are quick.
SMALL_CALL = {"N": 6, "M": 5, "F": 4, "R": 4} | dict.fromkeys("HDP", 3) | dict.fromkeys("BEGW", 2)
_SHAKES = 6  # of the arguments, to tell what rounding can do to a gradient


def _sizes(op: Op, random: Random) -> Iterator[dict[str, int]]:
    names = settable(op)
    rows, widths = ([name for name in group if name in names] for group in (ROWS, WIDTHS))
    many = [{name: random.choice(_MANY) for name in rows}]
    many += [{name: random.choice(_MANY)} for name in (rows if rows[1:] else rows[:1])]
    wide = [{name: random.choice(_WIDE), "H": 3} for name in widths]
    wide.append({name: random.choice(_WIDE[:5]) for name in widths})
    for large in (*many, *wide, {"B": 9, **dict.fromkeys(rows, 40)}):
        sizes = {name: random.choice(_FEW) for name in rows}
        sizes |= {name: random.randint(1, 3) for name in (*widths, "G")}
        sizes |= {name: random.choice([1, 1, 2]) for name in "BH"}
        sizes |= {name: random.choice([1, 3, 20, 50, 70]) for name in "WPR"}
        yield {name: size for name, size in (sizes | large).items() if name in names}


def tile_calls(op: Op, random: Random) -> Iterator[Call]:
    """Every other one comes again, with a NaN or an infinity in some rows."""
    for number, sizes in enumerate(_sizes(op, random)):
        (model,) = (tensor for tensor in op.tensor_args if tensor.is_floating and not tensor.like)
        dtypes = {model.name: torch.float32} if random.random() < 0.6 else {}
        found = islice(attempts(op, random, sizes, dtypes, MOST_ITERATIONS), 3)
        if call := next((call for call in found if call.valid), None):
            yield call
            if number % 2 == 0:
                with suppress(TooLarge):
                    arguments = _poisoned(call.arguments, random)
                    yield Call(arguments, verdict(op, arguments))


def _floats(arguments: Arguments) -> dict[str, Tensor]:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    return {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}


def _poisoned(arguments: Arguments, random: Random) -> Arguments:
    """The first and the last row are those that most conditions leave out."""
    name, tensor = random.choice([*_floats(arguments).items()])
    tensor = tensor.clone()
    if count := len(tensor):
        row = random.choice([0, count - 1, random.randrange(count)])
        tensor[row] = random.choice([math.nan, math.nan, math.inf, -math.inf])
    return arguments | {name: tensor}


def try_tile_gradients(kernels: Kernels, spec: Spec, op: Op, call: Call, random: Random) -> int:
    """Some arguments may be frozen. Returns how many gradients agree."""
    assert isinstance(call.expected, list)
    floats = [*_floats(call.arguments)]
    wanted = [name for name in floats if random.random() < 0.8] or floats
    source = torch.Generator().manual_seed(random.getrandbits(32))
    weights = [torch.randn(r.shape, generator=source).to(r.dtype) for r in call.expected]
    arguments = changed(moved(call.arguments, kernels.device), Tensor.detach)
    leaves = [arguments[name].requires_grad_() for name in wanted]
    results = kernels.run(op, arguments)
    pairs = [(r, w.to(r)) for r, w in zip(results, weights, strict=True) if r.requires_grad]
    found = tuple(map(torch.zeros_like, leaves))  # right if they are only in conditions
    if pairs:
        with kernels.checked():
            roots, upstream = zip(*pairs, strict=True)
            found = torch.autograd.grad(roots, leaves, upstream, materialize_grads=True)

    def interpreted(arguments: Arguments) -> Mapping[str, Tensor]:
        coming = {result.name: w for result, w in zip(op.results, weights, strict=True)}
        own = gradients(spec, op, arguments, coming, wanted)
        return {k: torch.zeros(arguments[k].shape) if v is None else v for k, v in own.items()}

    def shaken(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        signs = torch.randint(-1, 2, tensor.shape, generator=source)
        return (tensor * (1 + signs.double() * _rounding(tensor.dtype) / 4)).to(tensor.dtype)

    expected = interpreted(call.arguments)
    slack = {name: _tolerance(gradient) for name, gradient in expected.items()}
    for _ in range(_SHAKES):  # a kink, or a sum that cancels, makes some elements less certain
        each = zip(wanted, found, strict=True)
        if not any(problems := [_difference(k, v.cpu(), expected[k], slack[k]) for k, v in each]):
            return len(wanted)
        for name, other in interpreted(changed(call.arguments, shaken)).items():
            slack[name] = slack[name].maximum(2 * (other.double() - expected[name]).abs())
    call.refute(op, f"training {', '.join(wanted)}: {next(filter(None, problems))}")
    return 0


def _rounding(dtype: torch.dtype) -> float:
    """Relative to the largest element of a gradient."""
    return {torch.float64: 1e-10, torch.float32: 5e-5}.get(dtype, 4 * torch.finfo(dtype).eps)


def _tolerance(expected: Tensor) -> Tensor:
    sizes = expected.double().nan_to_num(0, 0, 0).abs()
    largest = max(float(sizes.max()) if sizes.numel() else 0, 1)
    return torch.full_like(sizes, _rounding(expected.dtype) * largest)


def _difference(name: str, actual: Tensor, expected: Tensor, slack: Tensor) -> str:
    """Infinities that meet give NaN or not by the order of a sum, so only numbers are compared."""
    is_close = (actual.double() - expected).abs() <= slack
    if not len(wrong := (expected.isfinite() & slack.isfinite() & ~is_close).nonzero()):
        return ""
    at = tuple(wrong[0].tolist())
    first = f"at {list(at)} it is {actual[at].item()}, not {expected[at].item()}"
    return f"{len(wrong)} element(s) of the gradient of {name} differ; {first}"
