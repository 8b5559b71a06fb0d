"""Resolves `extends`: an op's entry laid over that of an earlier op."""

from __future__ import annotations

from collections.abc import Mapping as Dictionary

from ..diagnostics import Mistake, suggestion
from ..nodes import Mapping, Node, Scalar, Sequence
from . import fields

NOT_INHERITED = ("replaces", "examples", "reference")


def resolve(node: Node, earlier: Dictionary[str, Node]) -> Node:
    base = node.get("extends") if isinstance(node, Mapping) else None
    if base is None:
        return node
    name = fields.scalar(base, "the name of an op").text
    if name not in earlier:
        raise Mistake(base.location, f"no op '{name}' stands above", suggestion(name, earlier))
    merged = {
        k.text: (k, v) for k, v in fields.entries(earlier[name]) if k.text not in NOT_INHERITED
    }
    for key, value in fields.entries(node):
        if key.text in merged:
            old = merged[key.text][1]
            value = _steps(old, value) if key.text == "steps" else _merge(old, value)
        merged[key.text] = (key, value)
    return Mapping(tuple(merged.values()), node.location)


def _merge(old: Node, new: Node) -> Node:
    """Mappings are merged key by key, except an argument that states its `type` again."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    merged = list(old.entries)
    for key, value in new.entries:
        names = [name.text for name, _ in merged]
        if key.text in names:
            index = names.index(key.text)
            restated = isinstance(value, Mapping) and value.get("type") is not None
            merged[index] = (key, value if restated else _merge(merged[index][1], value))
        else:
            index, value = _placed(value, names)
            merged.insert(index, (key, value))
    return Mapping(tuple(merged), new.location)


def _placed(value: Node, names: list[str]) -> tuple[int, Node]:
    """A new entry goes last, or in front of the one that its `before` names."""
    before = value.get("before") if isinstance(value, Mapping) else None
    if not isinstance(before, Scalar):
        return len(names), value
    if before.text not in names:
        hint = suggestion(before.text, names)
        raise Mistake(before.location, f"there is no '{before.text}' to stand before", hint)
    rest = tuple(entry for entry in fields.entries(value) if entry[0].text != "before")
    return names.index(before.text), Mapping(rest, value.location)


def _steps(old: Node, new: Node) -> Node:
    """A step adds its keys to the inherited step of its pattern; with none, it comes last."""
    steps = list(fields.items(old))
    inherited = [[key.text for key, _ in fields.entries(step)] for step in steps]
    for step in fields.items(new):
        pattern = [key.text for key, _ in fields.entries(step)]
        if inherited.count(pattern) > 1:
            raise Mistake(step.location, "several inherited steps have this pattern")
        if pattern in inherited:
            index = inherited.index(pattern)
            steps[index] = _merge(steps[index], step)
        else:
            steps.append(step)
    return Sequence(tuple(steps), new.location)
