"""Holds an op's gradients to the slopes of its interpreter, which are taken in doubles.

Each floating argument is moved in one random direction, and each floating result is weighted at
random. A wrong entry anywhere in the Jacobian then changes the one number that is compared.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from random import Random
from typing import Any

import torch
from torch import Tensor

from ..ir import primitives as p
from ..ir.dependence import left_out, sources
from ..ir.expr import Expr, walk
from ..ir.graph import Op
from ..ir.traverse import exprs_in
from ..reference import Refusal, interpret_in_doubles
from ..reference.values import PLAIN, Evaluators, Names, Watcher
from .calls import Arguments, changed, tensors_in
from .compare import Kernels, Mismatch, moved, showing
from .rounding import widened
from .samples import MOST_ITERATIONS, NoSample, sample

_STEP = 1e-6
_DRAWS = 60
_MOST_TENSORS = 6  # of the arguments, and of the results, that are tried by themselves
# Relative to the size of the terms. Any narrower dtype has 4 of its own roundings.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-3}


def trained(op: Op) -> list[str]:
    """The arguments whose gradient must be right or refused: all floats but those with 'none'."""
    constant = {gradient.argument for gradient in op.gradients if gradient.formula is None}
    floats = (t for t in op.tensor_args if any(dtype.family == "float" for dtype in t.dtypes))
    return [tensor.name for tensor in floats if tensor.name not in constant]


def _can_train(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0


def differentiable_calls(
    op: Op, seed: int, scale: int = 8, fixed: Mapping[str, Any] | None = None
) -> Iterator[Arguments]:
    """Finite calls, in each of which a further result depends on a further argument.

    The floats are as wide as they can be, unless `fixed` says otherwise.
    """
    found, names, random = sources(op), trained(op), Random(seed)
    pending = {
        (name, result.name)
        for name, result in product(names, op.results)
        if name in found.get(result.tensor.ref.name, ())
    } or set(product(names, (result.name for result in op.results)))
    untried = {name for name, _ in pending}
    for draw in range(_DRAWS):
        dtypes = dict(fixed or {})
        for tensor in (tensor for tensor in op.tensor_args if tensor.name in names):
            widest = [dtype.name for dtype in tensor.dtypes if dtype.family == "float"][-1]
            if not tensor.optional or random.random() < 0.6:
                dtypes.setdefault(tensor.name, getattr(torch, widest))
        arguments, results = sample(op, _DRAWS * seed + draw, scale, dtypes)
        values = arguments | {r.name: value for r, value in zip(op.results, results, strict=True)}
        floats = {n: [*filter(_can_train, tensors_in(value))] for n, value in values.items()}
        met = {
            (argument, result)
            for argument, result in pending
            if floats[argument] and floats[result]
        }
        if met and all(tensor.isfinite().all() for tensor in tensors_in(floats)):
            yield arguments
            pending -= met
            untried -= {argument for argument, _ in met}
        if not pending:
            return
    if untried:
        raise NoSample(
            f"in none of {_DRAWS} random calls did {', '.join(sorted(untried))} have elements and "
            "reach a finite result, so its gradient cannot be checked"
        )


def gradcheck(
    kernels: Kernels, op: Op, seed: int, scale: int = 8, fixed: Mapping[str, Any] | None = None
) -> None:
    """With all arguments or one of them trained, and with gradients from all results or one."""
    random = Random(seed)
    for arguments in differentiable_calls(op, seed, scale, fixed):
        call = Slopes(op, arguments, seed)
        inputs, outputs = call.inputs, call.outputs
        cases = [(inputs, outputs)]
        cases += [([one], outputs) for one in _some(inputs, random)]
        cases += [(inputs, [one]) for one in _some(outputs, random)]
        if call.refused:  # which would otherwise hide the rest
            cases += [([a], [b]) for a, b in product(_some(inputs, random), _some(outputs, random))]
        for wanted, upstream in dict.fromkeys((tuple(a), tuple(b)) for a, b in cases):
            with showing(op.name, arguments):
                if problem := call.problem(kernels, wanted, upstream):
                    raise Mismatch(problem)


@dataclass(frozen=True, eq=False)
class _Place:
    """A floating tensor of a call, with the random direction or weights that go with it."""

    name: str
    label: str
    number: int  # among the tensors of the arguments, or of the results
    value: Tensor
    vector: Tensor


def _some(places: Sequence[_Place], random: Random) -> list[_Place]:
    return random.sample(places, min(len(places), _MOST_TENSORS))


def _places(values: Mapping[str, Any], names: Iterable[str], seed: int) -> list[_Place]:
    generator, places = torch.Generator().manual_seed(seed % (1 << 62)), []
    labelled = (
        (name, f"{name}[{at}]" if isinstance(value, list) else name, tensor)
        for name, value in values.items()
        for at, tensor in enumerate(tensors_in(value))
    )
    for number, (name, label, tensor) in enumerate(labelled):
        if name in names and _can_train(tensor):
            vector = torch.randn(tensor.shape, generator=generator).bfloat16().half().double()
            places.append(_Place(name, label, number, tensor, vector))
    return places


@cache
def _detaches(op: Op) -> bool:
    return any(expr.op is p.DETACH for expr in walk(*exprs_in(op.program)))


class _Detached:
    """What `detach` gives in the first run, it gives in the later ones."""

    def __init__(self) -> None:
        self.recorded: dict[Expr, list[float]] = defaultdict(list)
        self.replayed: dict[Expr, deque[float]] | None = None

    def rewind(self) -> None:
        self.replayed = {expr: deque(values) for expr, values in self.recorded.items()}

    def watcher_of(self, expr: Expr) -> Watcher | None:
        def detached(value: float, _: Names) -> float:
            if self.replayed is None:
                self.recorded[expr].append(value)
            elif rest := self.replayed.get(expr):
                return rest.popleft()
            return value

        return detached if expr.op is p.DETACH else None


class Slopes:
    """One call, with how each result moves as each argument does."""

    def __init__(self, op: Op, arguments: Arguments, seed: int) -> None:
        self.op, self.arguments, self.refused = op, arguments, set(left_out(op))
        self._detached = _Detached()
        self._evaluators = Evaluators(self._detached.watcher_of) if _detaches(op) else PLAIN
        results = self._interpret(changed(arguments, widened))
        names = [result.name for result in op.results]
        self.inputs = _places(arguments, trained(op), 2 * seed)
        self.outputs = _places(dict(zip(names, results, strict=True)), names, 2 * seed + 1)
        self._slopes: dict[tuple[_Place, _Place], Tensor] = {}
        for place in self.inputs:
            ahead, behind = (self._shifted(place, step) for step in (_STEP, -_STEP))
            for result, a, b in zip(self.outputs, ahead, behind, strict=True):
                bend, rise, size = (a + b - 2 * result.value).abs(), a - b, result.value.abs()
                smooth = bend <= 1e-3 * rise.abs() + 1e-4 * _STEP * (size + size.mean())
                result.vector[~smooth] = 0  # at a kink or a step, no slope is the right one
                self._slopes[place, result] = rise.where(smooth, 0) / (2 * _STEP)

    def _interpret(self, arguments: Arguments) -> list[Any]:
        results = interpret_in_doubles(self.op, arguments, MOST_ITERATIONS, self._evaluators)
        self._detached.rewind()
        return results

    def _shifted(self, place: _Place, step: float) -> list[Tensor]:
        def shift(tensor: Tensor) -> Tensor:
            return (
                widened(tensor) + step * place.vector if tensor is place.value else widened(tensor)
            )

        try:
            found = list(tensors_in(self._interpret(changed(self.arguments, shift))))
        except Refusal:  # the call is at the very edge of a `require`
            return [torch.full_like(result.value, torch.nan) for result in self.outputs]
        return [found[result.number] for result in self.outputs]

    def problem(
        self, kernels: Kernels, wanted: Sequence[_Place], upstream: Sequence[_Place]
    ) -> str:
        arguments = changed(moved(self.arguments, kernels.device), Tensor.detach)
        tensors = list(tensors_in(arguments))
        leaves = [tensors[place.number].requires_grad_() for place in wanted]
        results = list(tensors_in(kernels.run(self.op, arguments)))
        weighted = [(results[place.number], place.vector) for place in upstream]
        live = [
            (result, weights.to(result)) for result, weights in weighted if result.requires_grad
        ]
        setting = f"training {_labels(wanted)}, with gradients from {_labels(upstream)}"
        gradients: Sequence[Tensor | None] = [None] * len(leaves)
        try:
            if live:
                roots, weights = zip(*live, strict=True)
                with kernels.checked():
                    gradients = torch.autograd.grad(roots, leaves, weights, allow_unused=True)
        except RuntimeError as error:
            pairs = self.refused & {(a.name, b.name) for a, b in product(wanted, upstream)}
            named = any(f"how {result} depends on {name};" in str(error) for name, result in pairs)
            return "" if named else f"the backward raised, {setting}: {error}"
        dtypes = {tensor.dtype for tensor in (*tensors, *results) if _can_train(tensor)}
        tolerance = max(_TOLERANCES.get(dtype, 4 * torch.finfo(dtype).eps) for dtype in dtypes)
        for place, gradient in zip(wanted, gradients, strict=True):
            ours = place.vector * (0 if gradient is None else gradient.cpu())
            true = torch.cat([(r.vector * self._slopes[place, r]).flatten() for r in upstream])
            # Terms may cancel within one element, and those are about as large as the results.
            least = max(float(result.value.abs().mean()) for result in upstream)
            allowed = tolerance * (ours.norm() + true.norm() + least * len(true) ** 0.5)
            if not abs(ours.sum() - true.sum()) <= allowed or not allowed.isfinite():
                return (
                    f"the backward does not match the forward, {setting}: in a random direction, "
                    f"the gradient of {place.label} has the slope {ours.sum():.6g}, "
                    f"not {true.sum():.6g}"
                )
        return ""


def _labels(places: Iterable[_Place]) -> str:
    return ", ".join(place.label for place in places)
