"""Checks one op's entry, apart from what depends on other ops."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from itertools import chain

from ..diagnostics import AlreadyReported, Mistake
from ..ir.graph import KEY, MAX_ARGUMENTS, Argument, Op
from ..nodes import Mapping, Node, Scalar
from . import fields
from .arguments import Arguments
from .draws import KEY_ARGUMENT, when_drawing
from .fields import Fields
from .results import Results
from .scope import Draft, Scope
from .step import Patterns, StepReader

KEYS = (
    *("doc", "replaces", "extends", "args", "returns", "require", "let", "steps"),
    *("backward", "examples", "returns_list", "reference"),
)
_TARGET_KEYS = tuple("write last total copy add into counts_into order_into positions_into".split())
_MOVE_PARTS = ("row_gather", "row_scatter_add")


def read_op(draft: Draft, key: Scalar, entry: Fields, patterns: Patterns) -> tuple[Op, Scope]:
    report = draft.report
    failures = report.failures
    replaces = entry.text("replaces")
    if replaces and not re.fullmatch(r"\w+::\w+", replaces):
        report.add(Mistake(entry["replaces"].location, "expected an op, as 'namespace::name'"))
    draft.moves_parts = any(key.text in _MOVE_PARTS for key in _pattern_names(entry["steps"]))
    outer = Scope(draft)
    arguments = Arguments(outer, entry["args"])
    scope = arguments.scope = outer.with_macros(entry.entries("let"))
    results = Results(scope, entry.get("returns") if draft.mutable else entry["returns"])
    args = arguments.check(entry.get("require"))
    _refuse_too_many(args, entry["args"])
    if report.failures == failures and not any(map(_chooses_device, args)):
        raise Mistake(entry["args"].location, "an op needs a required tensor, to choose the device")
    if report.failures > failures:
        _excuse_sizes(draft, entry["args"])

    for number, node in enumerate(fields.items(entry["steps"]), 1):
        excuse = partial(_excuse_targets, draft, node)
        with report.attempt(f"step {number} of {draft.name}", on_failure=excuse):
            _read_step(scope, results, patterns, node, number)
    written = results.finish(args, report.failures == failures)
    if report.failures > failures:
        raise AlreadyReported
    for name, at in draft.declared.items():
        temporary = name in draft.tensors and name not in results.entries
        if temporary and name not in draft.used and all(name != arg.name for arg in args):
            report.add(Mistake(at, f"'{name}' is not a result, and no later step reads it"))
    for name in (name for name in sorted(draft.mutable) if draft.values[name].name == name):
        report.add(Mistake(draft.declared[name], f"'{name}' is mutable, but no step updates it"))
    if draft.mutable:
        entry.refuse(["backward"], "does not apply to an op with a mutable argument")
    if KEY in draft.tensors:
        args += (KEY_ARGUMENT,)
        _refuse_too_many(args, entry["args"])
    op = Op(
        draft.name,
        key.location,
        args,
        written,
        tuple(draft.program),
        dict(draft.tensors),
        dict(draft.contents),
        dict(draft.list_lengths),
        doc=entry.text("doc"),
        replaces=replaces or None,
        returns_list=entry.flag("returns_list"),
        reference=entry.text("reference") or None,
    )
    uneven = (r.tensor.is_list or (r.tensor.optional and r is not written[-1]) for r in written)
    if op.returns_list and (any(uneven) or not written):
        hint = "all must be single tensors, and only the last may be absent"
        raise Mistake(entry["returns_list"].location, "these results cannot form one list", hint)
    if op.reference and not re.fullmatch(r".+\.py:[A-Za-z_]\w*", op.reference):
        raise Mistake(entry["reference"].location, "expected a function, as 'file.py:name'")
    return replace(op, draws=when_drawing(op)), scope


def _pattern_names(steps: Node) -> list[Scalar]:
    entries = (step.entries for step in fields.items(steps) if isinstance(step, Mapping))
    return [key for key, _ in chain(*entries)]


def _refuse_too_many(args: tuple[Argument, ...], at: Node) -> None:
    if len(args) > MAX_ARGUMENTS:
        text = f"torch allows an op {MAX_ARGUMENTS} arguments, but this has {len(args)}"
        raise Mistake(at.location, text, "pass tensors together, as a Tensor[]")


def _chooses_device(argument: Argument) -> bool:
    return argument.type in ("Tensor", "Tensor[]") and not argument.on_host


def _read_step(scope: Scope, results: Results, patterns: Patterns, node: Node, number: int) -> None:
    entries = fields.entries(node)
    if len(entries) != 1:
        hint = "indent the step's keys under the pattern's name"
        raise Mistake(node.location, "a step is one pattern with its keys", hint)
    key, body = entries[0]
    if (pattern := patterns[fields.choice(key, patterns, "pattern")]) is None:
        raise AlreadyReported
    entry = Fields(body, pattern.keys, scope.op.report)
    reader = StepReader(scope, results, entry, f"step {number}, {key.text}", key.location)
    pattern.read(reader)
    reader.host.note_uses(scope)


def _scalars(node: Node) -> list[Scalar]:
    if isinstance(node, Scalar):
        return [node]
    children = chain(*node.entries) if isinstance(node, Mapping) else node.items
    return [scalar for child in children for scalar in _scalars(child)]


def _nodes_under(node: Node, keys: tuple[str, ...]) -> list[Node]:
    """The values of `keys`, two levels of mappings down."""
    children = [value for _, value in node.entries] if isinstance(node, Mapping) else []
    found = (child.get(key) for child in children if isinstance(child, Mapping) for key in keys)
    return [value for value in found if value is not None]


def _excuse_sizes(draft: Draft, args: Node) -> None:
    """The sizes that a faulty argument would have named are not reported as unknown."""
    for node in _nodes_under(args, ("shape", "each")):
        words = (word for scalar in _scalars(node) for word in re.findall(r"\w+", scalar.text))
        draft.broken.update(word for word in words if word not in draft.values)


def _excuse_targets(draft: Draft, step: Node) -> None:
    """The tensors that a faulty step would have written are not reported as unknown."""
    for node in _nodes_under(step, _TARGET_KEYS):
        names = (scalar.text.partition("[")[0] for scalar in _scalars(node))
        draft.broken.update(name for name in names if name not in draft.values)
