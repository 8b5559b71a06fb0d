"""Holds an op's graph to one meaning through all of the passes."""

from __future__ import annotations

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from jagforge.ir.graph import Op
from jagforge.ir.verifier import verify
from jagforge.passes import stages
from jagforge.reference import Refusal, interpret
from jagforge.testing.calls import Arguments
from jagforge.testing.compare import verdict

from .agreement import require_agreement
from .calls import Call

_stages: WeakKeyDictionary[Op, dict[str, Op]] = WeakKeyDictionary()


def verified_stages(op: Op) -> dict[str, Op]:
    """The graph after each pass that changes it."""
    if op not in _stages:
        found, before = {}, None
        for number, (name, graph) in enumerate(stages(op)):
            if graph.program != before:
                verify(graph)
                found[f"the graph after {name} (pass {number})"] = graph
            before = graph.program
        _stages[op] = found
    return _stages[op]


def audited(op: Op, arguments: Arguments) -> list[Any]:
    """The op's results, once every stage has given them and has kept to what it claims."""
    call = Call(arguments, verdict(op, arguments))
    for name, graph in verified_stages(op).items():
        require_agreement(op, call, name, partial(interpret, graph, arguments, audit=True))
    if isinstance(call.expected, Refusal):
        raise call.expected
    return call.expected
