"""Finds, for each check that an op's entry states, a call that fails just there."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice
from random import Random

from ..ir import primitives as p
from ..ir.analysis import root_name
from ..ir.expr import INT_MAX, Expr, walk
from ..ir.graph import Check, CheckDType, Op
from ..ir.tensor import Contents
from ..ir.traverse import exprs_in
from ..passes import lowered
from ..reference import Refusal, TooLarge
from .breakage import DTYPES, broken
from .calls import Arguments
from .compare import verdict
from .samples import Draw, sample

_TRIES = 6000


def stated_checks(op: Op) -> set[str]:
    """The messages of its dtypes, shapes, `holds` and `require`s, but for those that are proven.

    The checks that come with arithmetic and indexing are left out, as most of them cannot fail.
    """
    stated = [statement.value for statement in op.program if isinstance(statement, Check)]
    for step in op.steps:
        functions = (f for name, f in step.functions.items() if step.proves or name == "compute")
        stated += [check for f in functions for case in f.cases for check in case.checks]
        stated += exprs_in(step.sink) * step.sink.generated
    messages = {e.value for e in walk(*stated) if e.op is p.GUARD and _is_of_a_small_call(e)}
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


def failing_calls(op: Op, seed: int) -> dict[str, Arguments]:
    """By the check that each fails. The search ends once it has met all that are stated."""
    pending, found = stated_checks(op), {}
    for arguments in islice(_suspects(op, seed), _TRIES):
        if not pending:
            break
        with suppress(TooLarge):
            if isinstance(outcome := verdict(op, arguments, 500), Refusal):
                found.setdefault(check_of(outcome), arguments)
                pending.discard(check_of(outcome))
    return found


def _suspects(op: Op, seed: int) -> Iterator[Arguments]:
    """Valid calls with one thing broken, and draws that only keep to shapes and `holds`."""
    random = Random(seed)
    for turn in count(seed):
        valid = sample(op, turn, 4)[0]
        yield from (broken(valid, random) for _ in range(24))
        for _ in range(4):
            with suppress(IndexError, TooLarge):
                yield Draw(op, Random(random.random()), 4, {}).arguments()
