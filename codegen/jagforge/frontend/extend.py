"""Resolves `extends`: an op's entry laid over that of another op."""

from __future__ import annotations

from ..diagnostics import Mistake, suggestion
from ..nodes import MAX_DEPTH, Mapping, Node, Scalar, Sequence
from . import fields

NOT_INHERITED = ("replaces", "examples", "reference")


class Resolver:
    """Gives an op's whole entry. It may extend one above it, or any of another file."""

    def __init__(self, entries: list[tuple[Scalar, Node]]) -> None:
        self._entries = {key.text: (key, node) for key, node in entries}
        self._resolved: dict[str, Node] = {}

    def __call__(self, name: str, extending: tuple[str, ...] = ()) -> Node:
        if name not in self._resolved:
            node = self._entries[name][1]
            base = node.get("extends") if isinstance(node, Mapping) else None
            if base is not None:
                chain = (*extending, name)
                node = _laid_over(self(self._base(base, chain), chain), node)
            self._resolved[name] = node
        return self._resolved[name]

    def _base(self, node: Node, chain: tuple[str, ...]) -> str:
        name, keys = fields.scalar(node, "the name of an op").text, list(self._entries)
        file = self._entries[chain[-1]][0].location.file
        visible = keys[: keys.index(chain[-1])]
        visible += [other for other in keys if self._entries[other][0].location.file != file]
        if name not in visible:
            raise Mistake(node.location, f"no op '{name}' stands above", suggestion(name, visible))
        if name in chain:
            raise Mistake(node.location, f"'{name}' and '{chain[-1]}' extend each other")
        if len(chain) > MAX_DEPTH:
            raise Mistake(node.location, f"more than {MAX_DEPTH} ops extend each other in turn")
        return name


def _laid_over(base: Node, node: Node) -> Node:
    merged = {k.text: (k, v) for k, v in fields.entries(base) if k.text not in NOT_INHERITED}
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
