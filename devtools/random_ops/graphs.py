"""Holds an op's graph to one meaning through all of the passes."""

from __future__ import annotations

from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

from jagforge.ir.graph import Op
from jagforge.ir.verifier import Invalid, verify
from jagforge.kernel import DEVICES, listings
from jagforge.passes import stages
from jagforge.reference import Refusal, as_on_cuda, interpret
from jagforge.testing.calls import Arguments
from jagforge.testing.compare import disagreement, verdict

from .calls import Call

_stages: WeakKeyDictionary[Op, dict[str, Op]] = WeakKeyDictionary()


def verified_stages(op: Op) -> dict[str, Op]:
    """The graph after each pass that changes it. The statements of the last are verified too."""
    if op not in _stages:
        found, before = {}, None
        for number, (name, graph) in enumerate(stages(op)):
            if graph.program != before:
                verify(graph)
                found[f"{op.name} after pass {number}, {name}"] = graph
            before = graph.program
        if (on_cuda := as_on_cuda(graph)) is not graph:
            found[f"{op.name} with the steps for CUDA"] = on_cuda
        for step, device in product(graph.steps, DEVICES):
            for listing in listings(graph, step, device):
                listing.verify()
        _stages[op] = found
    return _stages[op]


def audited(op: Op, arguments: Arguments) -> list[Any]:
    """The op's results, once every stage has given them and has kept to what it claims."""
    call = Call(arguments, verdict(op, arguments))
    for name, graph in verified_stages(op).items():
        try:
            found: list[Any] | Refusal = interpret(graph, arguments, audit=True)
        except Refusal as refusal:
            found = refusal
        except Invalid as error:
            raise Invalid(f"{name}: {error}") from error
        if isinstance(found, Refusal) or isinstance(call.expected, Refusal):
            same = str(found) == str(call.expected)
            problem = "" if same else f"it gives: {found}\nnot: {call.expected}"
        else:
            problem = disagreement(op, arguments, found, call.expected)
        call.refute(op, problem and f"{name}: {problem}")
    if isinstance(call.expected, Refusal):
        raise call.expected
    return call.expected
