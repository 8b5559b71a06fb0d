"""Finds, for each check that an op's entry states, a call that fails just there."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice
from random import Random

import torch

from ..ir import primitives as p
from ..ir.analysis import root_name
from ..ir.common_steps import ROOM_CHECK
from ..ir.expr import INT_MAX, Expr, walk
from ..ir.graph import Check, CheckDType, Op
from ..ir.tensor import Contents
from ..ir.traverse import exprs_in
from ..passes import lowered
from ..reference import Refusal, TooLarge
from ..reference.values import evaluate
from .breakage import DTYPES, broken
from .calls import Arguments, changed
from .compare import verdict
from .samples import Draw, sample
from .sharing import shared


def stated_checks(op: Op) -> set[str]:
    """The messages of its dtypes, shapes, `holds` and `require`s, but for those that are proven.

    The checks that come with arithmetic, indexing and copying are left out, as most cannot fail.
    """
    stated = [statement.value for statement in op.program if isinstance(statement, Check)]
    for step in (step for step in op.steps if not step.title.endswith(ROOM_CHECK)):
        is_holds = any(arg.name in step.proves for arg in op.args)
        functions = (f for name, f in step.functions.items() if is_holds or name == "compute")
        stated += [check for f in functions for case in f.cases for check in case.checks]
        if step.sink.generated:
            stated += exprs_in(step.sink)
    messages = {e.value for e in walk(*stated) if e.op is p.GUARD and _is_of_a_small_call(e)}
    viewed = tuple(f"{result.name} has " for result in op.results if result.tensor.stored)
    messages = {text for text in messages if not text.startswith(viewed)}  # no caller's fault
    # The callers of a private op may have made its checks unreachable. It is tested by itself.
    messages = {text for text in messages if not text.startswith("in _")}
    guards = [e for e in walk(*exprs_in(lowered(op).program)) if e.op is p.GUARD]
    kept = {e.value for e in guards if e.value in messages or _is_of_an_index(op, e)}
    typed = (s.tensor for s in op.program if isinstance(s, CheckDType))
    names = {str(dtype).removeprefix("torch.") for dtype in DTYPES}
    narrow = (t for t in typed if t.like or names - {dtype.name for dtype in t.dtypes})
    return kept | {_of_dtype(tensor.name) for tensor in narrow}


def _of_dtype(name: str) -> str:
    return f"{name} has another dtype"


def _is_of_a_small_call(guard: Expr) -> bool:
    """Whether it is a statement by itself, and not one on the range of an integer type."""
    test = guard.args[1].plain
    limited = test.op is p.FITS or any(arg is p.const(INT_MAX) for arg in test.args)
    return guard.args[0] is p.TRUE and not limited


def _is_of_an_index(op: Op, guard: Expr) -> bool:
    """Whether it is what `holds: index` asks of an entry."""
    entry, test = guard.args[:2]
    if entry.op is not p.LOAD or test.op is not p.BELOW:
        return False
    return op.contents.get(op.tensors[root_name(entry)].name, Contents()).bound is not None


def check_of(refusal: Refusal) -> str:
    if refusal.guard:
        return str(refusal.guard.value)
    wrong_dtype = re.match(r"\w+: (\w+)(\[\d+\])? has dtype ", str(refusal))
    return _of_dtype(wrong_dtype[1]) if wrong_dtype else str(refusal)


@shared
def failing_calls(op: Op, seed: int, tries: int = 6000) -> dict[str, Arguments]:
    """By the check that each fails. The search ends once it has met all that are stated."""
    pending, found = stated_checks(op), dict[str, Arguments]()
    for arguments in islice(_suspects(op, seed), tries):
        if not pending:
            break
        with suppress(TooLarge):
            if isinstance(outcome := verdict(op, arguments, 500), Refusal):
                for check in (check_of(outcome), *_shadowed(op, outcome)):
                    found.setdefault(check, arguments)
                    pending.discard(check)
    return found


def _shadowed(op: Op, refusal: Refusal) -> Iterator[str]:
    """Stated checks that the call fails too, if one on arithmetic or indexing came first."""
    if refusal.guard is None or refusal.guard.args[0] is p.TRUE:
        return
    for check in (s.value for s in op.program if isinstance(s, Check) and s.each is None):
        sizes = all(isinstance(refusal.names.get(name), int) for name in check.reads)
        try:
            evaluate(check if sizes else p.TRUE, refusal.names)
        except Refusal as later:
            yield check_of(later)


def _suspects(op: Op, seed: int) -> Iterator[Arguments]:
    """Valid calls with one thing broken, and tiny draws with many zeros that were never mended."""
    random = Random(seed)

    def zeroed(tensor: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(tensor) if random.random() < 0.3 else tensor

    for next_seed in count(seed):
        valid = sample(op, next_seed, 4)[0]
        yield from (broken(valid, random) for _ in range(24))
        yield {name: [] if isinstance(value, list) else value for name, value in valid.items()}
        for scale in (1, 2, 4) * 3:
            with suppress(IndexError, TooLarge):
                yield changed(Draw(op, Random(random.random()), scale, {}).arguments(), zeroed)
