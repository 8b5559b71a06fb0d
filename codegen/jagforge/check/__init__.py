"""Checks a loaded file: its names, types and shapes. The result is the model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from .. import dtypes
from ..diagnostics import Mistake, Report
from ..load import Node, load
from ..model import Op, Spec
from . import extend, fields
from .backward import read_gradients
from .declarations import read_dtypes
from .examples import read_examples
from .fields import Fields
from .op import KEYS, read_op
from .scope import Draft, Scope

FORMAT = "1"

# The generated package has these beside its ops.
PACKAGE_NAMES = ("library_paths", "check_errors", "take_over", "torch", "annotations")


def read_spec(path: Path) -> Spec:
    """Load and check a file. Raises `SpecError` with every mistake in it."""
    report = Report()
    specs = []
    with report.attempt():
        specs.append(_read_file(path, load(path, report), report))
    report.raise_mistakes()
    return specs[0]


def _read_file(path: Path, root: Node, report: Report) -> Spec:
    file = Fields(root, ("format", "namespace", "dtypes", "ops"), report)
    if fields.scalar(file["format"]).text != FORMAT:
        hint = "a newer jagforge may read it"
        raise Mistake(file["format"].location, f"only format {FORMAT} is known", hint)
    namespace = ""
    with report.attempt():
        namespace = fields.identifier(file["namespace"])
    sets = dict(dtypes.SETS)
    for key, value in fields.entries(file.get("dtypes")):
        with report.attempt():
            name = fields.identifier(key)
            if name in sets or name in dtypes.BY_NAME or name in dtypes.ALIASES:
                raise Mistake(key.location, f"'{name}' already names a dtype or a set of them")
            sets[name] = (dtypes.INT64,)  # so that a mistake here is not reported at every use
            sets[name] = read_dtypes(value, sets)

    nodes: dict[str, Node] = {}
    ops: dict[str, Op | None] = {}
    pending: list[tuple[Op, Scope, Fields]] = []
    if not fields.entries(file["ops"]):
        raise Mistake(file["ops"].location, "the file has no ops")
    for key, value in fields.entries(file["ops"]):
        ops[key.text] = None
        with report.attempt(key.text):
            name = fields.identifier(key, private=True)
            if name in PACKAGE_NAMES:
                raise Mistake(key.location, f"the generated package needs the name '{name}'")
            nodes[name] = extend.resolve(value, nodes)
            entry = Fields(nodes[name], KEYS, report)
            op, scope = read_op(Draft(name, report, sets), entry)
            ops[name] = op
            pending.append((op, scope, entry))

    complete = {}
    for op, scope, entry in pending:
        with report.attempt(op.name):
            failures = report.failures
            gradients = read_gradients(scope, op, ops, entry.get("backward"))
            if report.failures == failures:
                scope.report_unused(Scope(scope.op))
            examples = read_examples(op, entry.get("examples"), report)
            complete[op.name] = replace(op, gradients=gradients, examples=examples)
    return Spec(path.name, namespace, complete)
