"""Holds a package's values and gradients to the plain form of the same text."""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

import jagforge
from jagforge.check import read_spec
from jagforge.ir.graph import KEY
from jagforge.passes import lowered
from jagforge.reference import interpret
from jagforge.testing.compare import Kernels, Mismatch, moved, showing

from ..random_ops import packages
from .cases import Case, calls, file_of, listed_cases, random_case
from .plain import Names, Plain, stacked

_TRAINED = ("x", "y", "z", "square")
_KEY = torch.tensor([0x1234_5678_9ABC_DEF0])
_uniform = cache(partial(jagforge.uniform, _KEY))
_GRADIENT = "the gradient of "
_BATCH = 10  # random ops in one package


class Trial:
    """Some cases, as one file that both sides read."""

    def __init__(
        self,
        cases: Sequence[Case],
        namespace: str,
        folder: Path,
        compiled: bool,
        device: str = "cpu",
    ) -> None:
        path = folder / f"{namespace}.yaml"
        path.write_text(yaml.safe_dump(file_of(cases, namespace), sort_keys=False, width=10_000))
        self.entries = yaml.safe_load(path.read_text())["ops"]
        self.spec = read_spec(path)
        if compiled:
            package = packages.compiled(self.spec, folder)
        else:
            package = packages.interpreted(
                self.spec, folder, lambda op, call: interpret(lowered(op), call)
            )
        self.kernels = Kernels(package, device)

    def check(self, case: Case, which: int) -> tuple[int, int]:
        """Raises `Mismatch`. Returns how many numbers were compared, and how many there were."""
        compared = total = 0
        for arguments, sizes in calls(case, which):
            ours, weights = self._ours(case, arguments)
            plain, shaken = (
                _plain(self.entries[case.name], arguments, sizes, weights, shake)
                for shake in (False, True)
            )
            for name, actual in ours.items():
                narrowest = max((actual, arguments["x"]), key=lambda t: torch.finfo(t.dtype).eps)
                tolerance = max(8 * torch.finfo(narrowest.dtype).eps, 1e-9)
                expected = plain[name].to(actual.dtype)
                signed = not name.startswith(_GRADIENT)
                certain = _agree(shaken[name], plain[name], 1e-10, signed)
                wrong = (certain & ~_agree(actual, expected, tolerance, signed)).nonzero()
                compared, total = compared + int(certain.sum()), total + certain.numel()
                for at in map(tuple, wrong[:1].tolist()):
                    text = case.spelled(case.expressions[which])
                    text += f", where t is {case.spelled(case.temporary)}" if case.temporary else ""
                    found = f"{name}{list(at)} is {actual[at]}, but torch gives {expected[at]}"
                    with showing(case.name, arguments):
                        raise Mismatch(f"{text}\n{found}")
        return compared, total

    def _ours(self, case: Case, arguments: Names) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        op = self.spec.ops[case.name]
        call = moved(arguments | ({KEY: _KEY} if KEY in op.tensors else {}), self.kernels.device)
        call = call if case.updates else _with_leaves(call)
        outcomes = dict(zip(op.outcomes, self.kernels.run(op, call), strict=True))
        generator = torch.Generator().manual_seed(0)
        weights = {  # never 0
            name: torch.randint(1, 64, value.shape, generator=generator) / 16 - 2.03125
            for name, value in outcomes.items()
        }
        return _with_gradients(outcomes, weights, call), weights


def _with_leaves(arguments: Names) -> Names:
    return arguments | {name: arguments[name].clone().requires_grad_() for name in _TRAINED}


def _with_gradients(
    outcomes: Mapping[str, Tensor], weights: Mapping[str, Tensor], call: Names
) -> dict[str, Tensor]:
    if roots := {name: value for name, value in outcomes.items() if value.requires_grad}:
        torch.autograd.backward([*roots.values()], [weights[n].to(v) for n, v in roots.items()])
    found = {name: value.detach().cpu() for name, value in outcomes.items()}
    for name, leaf in ((name, call[name]) for name in _TRAINED if call[name].requires_grad):
        gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
        found[_GRADIENT + name] = gradient.cpu()
    return found


def _plain(
    entry: Mapping[str, Any],
    arguments: Names,
    sizes: Mapping[str, int],
    weights: Mapping[str, Tensor],
    shaken: bool,
) -> dict[str, Tensor]:
    call = _with_leaves(arguments | {name: arguments[name].double() for name in _TRAINED})
    found = Plain(call | {"dtype of z": arguments["z"].dtype}, sizes, _uniform, shaken).run(entry)
    outcomes = {
        name: own
        if isinstance(own, Tensor)
        else stacked(dict(sorted(own.items())), weights[name].shape)
        for name, own in found.items()
    }
    return _with_gradients(outcomes, weights, call)


def _agree(a: Tensor, b: Tensor, tolerance: float, signed: bool) -> Tensor:
    """A zero's sign counts in a value. In a gradient it depends on how torch adds up zeros."""
    a, b = a.double(), b.double()
    close = torch.isclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)
    return close & ~((a == 0) & (b == 0) & (a.signbit() != b.signbit())) if signed else close


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python build.py oracle")
    parser.add_argument("--ops", type=int, default=1000, help="random ops, of two expressions each")
    parser.add_argument("--seed", type=int, default=0, help="of the first; 0 also tries the list")
    parser.add_argument(
        "--on", choices=("interpreter", "cpu", "cuda-emulated"), default="interpreter"
    )
    options = parser.parse_args(arguments)
    os.environ["JAGFORGE_BACKEND"] = options.on if options.on == "cuda-emulated" else "native"
    cases = [*map(random_case, range(options.seed, options.seed + options.ops))]
    batches = [cases[first : first + _BATCH] for first in range(0, len(cases), _BATCH)]
    failures = compared = total = 0
    with tempfile.TemporaryDirectory(prefix="jagforge-oracle-") as folder:
        for batch in [listed_cases(), *batches] if options.seed == 0 else batches:
            trial = Trial(
                batch, f"oracle_{batch[0].name}", Path(folder), options.on != "interpreter"
            )
            for case, which in ((c, at) for c in batch for at in range(len(c.expressions))):
                try:
                    counts = trial.check(case, which)
                    compared, total = compared + counts[0], total + counts[1]
                except Mismatch as mismatch:
                    failures += 1
                    print(f"FAILED in {case.name}: {mismatch}\n", flush=True)
    print(f"{failures} expressions differ; {compared:,} of {total:,} numbers were certain enough")
    return int(failures > 0)
