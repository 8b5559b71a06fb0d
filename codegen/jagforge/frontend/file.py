"""Reads a whole file."""

from __future__ import annotations

import keyword
import re
from dataclasses import replace
from pathlib import Path

from .. import dtypes
from ..diagnostics import Mistake, Report
from ..ir.graph import Op, Spec
from ..nodes import Node
from ..patterns import built_in
from ..patterns.user import read_patterns
from . import extend, fields
from .backward import read_gradients
from .declarations import read_dtypes
from .examples import read_examples
from .fields import Fields
from .op import KEYS, read_op
from .scope import Draft, Scope

FORMAT = "1"
FILE_KEYS = ("format", "namespace", "version", "dtypes", "patterns", "ops")

# The generated package, or a namespace of `torch.ops`, has these beside its ops.
PACKAGE_NAMES = (
    "library_paths",
    "check_errors",
    "take_over",
    "TakeOver",
    "torch",
    "annotations",
    "name",
    "_dir",
)

# Defining an op twice aborts the process, and `torch.ops` has attributes of its own.
TORCH_NAMESPACES = (
    *("aten", "prim", "prims", "quantized", "c10d", "inductor", "profiler", "fbgemm"),
    *("higher_order", "load_library", "loaded_libraries", "import_module"),
)


def is_free_namespace(name: str) -> bool:
    valid = re.fullmatch(fields.NAME, name) and not keyword.iskeyword(name)
    return bool(valid) and name not in TORCH_NAMESPACES


def read_file(path: Path, root: Node, report: Report) -> Spec:
    file = Fields(root, FILE_KEYS, report)
    if fields.scalar(file["format"]).text != FORMAT:
        hint = "a newer jagforge may read it"
        raise Mistake(file["format"].location, f"only format {FORMAT} is known", hint)
    namespace = ""
    with report.attempt():
        namespace = fields.identifier(file["namespace"])
        if not is_free_namespace(namespace):
            raise Mistake(file["namespace"].location, f"'{namespace}' is taken", "choose your own")
    version = "0.1.0"
    with report.attempt():
        version = file.text("version") or version
        if not re.fullmatch(r"[0-9]+(\.[0-9]+)*((a|b|rc)[0-9]+)?", version):
            raise Mistake(file["version"].location, "expected a version, such as 1.2.0")
    patterns = {**built_in(), **read_patterns(file.get("patterns"), path.parent, report)}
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
            op, scope = read_op(Draft(name, report, sets, patterns), key, entry)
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
    return Spec(path, namespace, complete, version)
