"""The patterns that a file declares for itself, and the steps that use them."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from ...diagnostics import Mistake, Report
from ...ir import arithmetic as ar
from ...ir.expr import INTEGERS, NUMBERS, Expr, Kind
from ...ir.sinks import UserPattern, UserSink
from ...nodes import MAX_BYTES, Node
from .. import fields
from ..expressions import expression, integer
from ..fields import Fields
from ..scope import Scope
from ..step import COMMON_KEYS, Pattern, Patterns, StepReader

KEYS = ("doc", "folder", "values", "sizes", "reads", "writes")
VALUE_TYPES = {"int": Kind.INT, "float": Kind.FLOAT, "bool": Kind.BOOL}
_HEADERS = {"cpu": "cpu.h", "cuda": "cuda.cuh"}

# A file's own pattern hides any other built-in one, so that a new built-in never breaks a file.
_RESERVED = """map scatter scan segment_copy segment_sum segment_map segment_reduce cumulative_sum
    segment_scatter_add partition row_gather row_scatter_add""".split()


def read_patterns(node: Node | None, base: Path, report: Report) -> Patterns:
    patterns: Patterns = {}
    with report.attempt():
        for key, value in fields.entries(node):
            patterns[key.text] = None
            with report.attempt(f"the pattern {key.text}"):
                if (name := fields.identifier(key)) in _RESERVED:
                    raise Mistake(key.location, f"'{name}' is a built-in pattern")
                own = _declared(name, Fields(value, KEYS, report), base)
                report.texts |= {own.folder / _HEADERS[d]: text for d, text in own.sources.items()}
                keys = (*own.values, *own.sizes, *own.reads, *own.writes)
                patterns[name] = Pattern(partial(_read, own), keys)
    return patterns


def _declared(name: str, entry: Fields, base: Path) -> UserPattern:
    taken = {*COMMON_KEYS, "count"}

    def key(node: Node) -> str:
        if (text := fields.scalar(node, "a name").text) in taken:
            raise Mistake(node.location, f"the step already has a key '{text}'")
        taken.add(text)
        return text if text == "from" else fields.identifier(node)

    folder, sources = base / (entry.text("folder") or name), {}
    for device, file in _HEADERS.items():
        try:
            with (folder / file).open(encoding="utf-8-sig") as opened:
                sources[device] = opened.read(MAX_BYTES)
        except (OSError, ValueError) as error:
            if device == "cpu" or not isinstance(error, FileNotFoundError):
                reason = getattr(error, "strerror", "it is not UTF-8 text")
                raise Mistake(entry.location, f"cannot read {folder / file}: {reason}") from None
    declared = entry.entries("values")
    values = {key(k): VALUE_TYPES[fields.choice(kind, VALUE_TYPES)] for k, kind in declared}
    sizes, reads = (tuple(map(key, fields.items(entry.get(k)))) for k in ("sizes", "reads"))
    writes = tuple(map(key, fields.items(entry["writes"])))
    return UserPattern(name, folder, sources, values, sizes, reads, writes)


def _read(pattern: UserPattern, step: StepReader) -> None:
    entry = step.entry
    step.dense_loops()

    def values(scope: Scope) -> dict[str, Expr]:
        found = {}
        for key, kind in pattern.values.items():
            allowed = {Kind.INT: INTEGERS, Kind.FLOAT: NUMBERS}.get(kind, (kind,))
            found[key] = ar.convert(expression(scope, entry[key], *allowed), kind, entry.text(key))
        return found

    compute = step.function(values)
    sizes = {k: step.passed(integer(step.host, entry[k])) for k in pattern.sizes}
    tensors = {key: step.whole_tensor(entry[key]) for key in pattern.reads}
    for key in pattern.writes:
        tensors[key] = step.result(entry[key])
        if tensors[key].each:
            raise Mistake(entry[key].location, "expected a single tensor")
    step.add(UserSink(pattern, sizes, tensors), compute=compute)
