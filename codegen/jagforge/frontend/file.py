"""Reads a whole file, with those that it includes."""

from __future__ import annotations

import keyword
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from .. import dtypes
from ..diagnostics import AlreadyReported, Mistake, Report, suggestion
from ..dtypes import DType
from ..ir.graph import Op, Spec
from ..nodes import Node, Scalar
from . import extend, fields
from .backward import with_gradients
from .declarations import read_dtypes
from .examples import read_examples
from .fields import Fields
from .include import File, read_files
from .modules import read_modules
from .op import KEYS, read_op
from .patterns import BUILT_IN
from .patterns.user import read_patterns
from .replacements import read_replacements
from .scope import Draft, Scope
from .step import Patterns

MAX_CALLS = 16

# The generated package, or a namespace of `torch.ops`, has these beside its ops.
PACKAGE_NAMES = "library_paths check_errors take_over TakeOver torch annotations name _dir".split()

# Defining an op twice aborts the process, and `torch.ops` has attributes of its own.
TORCH_NAMESPACES = (
    *("aten", "prim", "prims", "quantized", "c10d", "inductor", "profiler", "fbgemm"),
    *("higher_order", "load_library", "loaded_libraries", "import_module"),
)


def is_free_namespace(name: str) -> bool:
    valid = re.fullmatch(fields.NAME, name) and not keyword.iskeyword(name)
    return bool(valid) and name not in TORCH_NAMESPACES


def read_file(path: Path, root: Node, report: Report, expand: Callable[[Op], Op]) -> Spec:
    """`expand` runs the first passes on an op as soon as its steps are read, because its callers
    and the formulas under `backward` are checked against all of its steps."""
    outermost = read_files(path, root, report)
    file = outermost.keys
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
    patterns = _patterns(outermost.innermost_first(), report)
    sets = _dtype_sets(outermost.innermost_first(), report)
    entries = _op_entries(outermost.outermost_first(), report)

    reader = _OpReader(entries, sets, patterns, report, expand)
    found = {name: reader.read(name) for name in entries}
    ops = {name: one and one[0] for name, one in found.items()}

    complete = {}
    for op, scope, entry in filter(None, found.values()):
        with report.attempt(op.name):
            failures = report.failures
            op = with_gradients(scope, op, ops, entry.get("backward"))
            if report.failures == failures:
                scope.note_uses(Scope(scope.op))
            examples = read_examples(op, entry.get("examples"), report)
            complete[op.name] = replace(op, examples=examples)
    replaced = [op.replaces for op in ops.values() if op and op.replaces]
    replacements = read_replacements(outermost.outermost_first(), replaced, report)
    modules = read_modules(outermost.outermost_first(), report)
    sources = {os.path.relpath(read, path.parent): text for read, text in report.texts.items()}
    return Spec(path, namespace, complete, version, replacements, modules, sources=sources)


_Entries = dict[str, tuple[Scalar, Node, Path]]  # each op's key and entry, and its file's folder


@dataclass
class _OpReader:
    """Reads each op once, and before any op that has it as a step."""

    entries: _Entries
    sets: dict[str, tuple[DType, ...]]
    patterns: Patterns
    report: Report
    expand: Callable[[Op], Op]

    def __post_init__(self) -> None:
        self._resolved = extend.Resolver([(key, value) for key, value, _ in self.entries.values()])
        self._found: dict[str, tuple[Op, Scope, Fields] | None] = {}
        self._callers: list[str] = []

    def read(self, name: str) -> tuple[Op, Scope, Fields] | None:
        """None stands for an op whose mistake is in the report."""
        if name not in self._found:
            self._found[name] = None
            self._callers.append(name)
            with self.report.attempt(name):
                self._found[name] = self._checked(name)
            self._callers.pop()
        return self._found[name]

    def _checked(self, name: str) -> tuple[Op, Scope, Fields]:
        key, _, folder = self.entries[name]
        if fields.identifier(key, private=True) in PACKAGE_NAMES:
            raise Mistake(key.location, f"the generated package needs the name '{name}'")
        entry = Fields(self._resolved(name), KEYS, self.report)
        draft = Draft(name, self.report, self.sets, self._callee)
        op, scope = read_op(draft, key, entry, self.patterns)
        op = replace(op, reference=op.reference and str(folder / op.reference))
        return self.expand(op), scope, entry

    def _callee(self, at: Scalar) -> Op:
        if at.text not in self.entries:
            raise Mistake(at.location, f"unknown op '{at.text}'", suggestion(at.text, self.entries))
        if at.text in self._callers:
            cycle = [*self._callers[self._callers.index(at.text) :], at.text]
            raise Mistake(at.location, "an op cannot call itself", " calls ".join(cycle))
        if len(self._callers) > MAX_CALLS:
            raise Mistake(at.location, f"more than {MAX_CALLS} calls are nested")
        if (found := self.read(at.text)) is None:
            raise AlreadyReported
        return found[0]


def _elsewhere(key: Scalar, first: Scalar, what: str) -> Mistake:
    hint = f"the first is on line {first.location.line} of {first.location.file}"
    return Mistake(key.location, f"another file has {what} '{key.text}'", hint)


def _patterns(files: list[File], report: Report) -> Patterns:
    patterns: Patterns = {**BUILT_IN}
    declared: dict[str, Scalar] = {}
    for file in files:
        own = read_patterns(file.keys.get("patterns"), file.path.parent, report)
        for key, _ in file.keys.entries("patterns") if own else ():
            if declared.setdefault(key.text, key) is not key:
                report.add(_elsewhere(key, declared[key.text], "a pattern"))
            else:
                patterns[key.text] = own[key.text]
    return patterns


def _dtype_sets(files: list[File], report: Report) -> dict[str, tuple[DType, ...]]:
    """Files may repeat a set, so that each can also be used alone."""
    sets = dict(dtypes.SETS)
    declared: dict[str, Scalar] = {}
    for key, value in (entry for f in files for entry in f.keys.entries("dtypes")):
        with report.attempt():
            name = fields.identifier(key)
            if name in dtypes.SETS or name in dtypes.BY_NAME or name in dtypes.ALIASES:
                raise Mistake(key.location, f"'{name}' already names a dtype or a set of them")
            if declared.setdefault(name, key) is key:
                sets[name] = (dtypes.INT64,)  # so that a mistake here is not reported at every use
                sets[name] = read_dtypes(value, sets)
            elif read_dtypes(value, sets) != sets[name]:
                raise _elsewhere(key, declared[name], "other dtypes in the set")
    return sets


def _op_entries(files: list[File], report: Report) -> _Entries:
    found: _Entries = {}
    for file in files:
        only_shares = "include" in file.keys or file is not files[0]
        for key, value in fields.entries(file.keys.get("ops") if only_shares else file.keys["ops"]):
            if (first := found.setdefault(key.text, (key, value, file.folder))[0]) is not key:
                report.add(_elsewhere(key, first, "an op"))
    if not found:
        raise Mistake((files[0].keys.get("ops") or files[0].keys).location, "the file has no ops")
    return found
