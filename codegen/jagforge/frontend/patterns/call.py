"""Reads `call`: another op as a step. It has no sink, as the steps of that op take its place."""

from __future__ import annotations

import ast

from ...diagnostics import Mistake
from .. import fields
from ..calls import written_arguments
from ..fitting import Fitting
from ..inlining import Inliner
from ..reader import Source
from ..step import Pattern, StepReader

UNUSED = "_"


def _read(step: StepReader) -> None:
    entry = step.entry
    entry.refuse(["for", "when", "cases", "require"], "does not apply to a call")
    source = Source(entry["op"])
    tree = source.tree
    if not isinstance(tree, ast.Call) or not isinstance(tree.func, ast.Name):
        raise source.mistake(tree, "expected a call, such as other_op(values, offsets)")
    callee = step.op.callee(source.part(tree.func))
    if packed := next((t for t in callee.tensors.values() if t.packed), None):
        text = f"'{callee.name}' cannot be a step, as '{packed.name}' has 'parts'"
        raise source.mistake(tree.func, text)

    names = [fields.scalar(node, "a name") for node in fields.one_or_more(entry["into"])]
    if len(names) != len(callee.results):
        hint = f"name each of {', '.join(r.name for r in callee.results)}, or write {UNUSED} for it"
        text = f"'{callee.name}' has {len(callee.results)} result(s)"
        raise Mistake(entry["into"].location, text, hint)
    into = {r.name: n for r, n in zip(callee.results, names, strict=True) if n.text != UNUSED}

    written, passes_on = written_arguments(source, tree, callee)
    fitting = Fitting(step.host, callee, source.part(tree))
    for param in callee.args:
        if param.name in written:
            fitting.read(param, source.part(written[param.name]))
        else:
            fitting.leave_out(param, passes_on)
    Inliner(step, fitting, into).run()


PATTERNS = {"call": Pattern(_read, ("op", "into"))}
