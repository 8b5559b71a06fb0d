"""Reads the shapes that YAML nodes must have: mappings with known keys, lists, names, flags."""

from __future__ import annotations

import keyword
import re
from collections.abc import Collection, Iterable

from ..diagnostics import AlreadyReported, Mistake, Report, suggestion
from ..nodes import Mapping, Node, Scalar, Sequence

NAME = r"[A-Za-z][A-Za-z0-9_]*"
SCHEMA_KEYWORDS = ("NoneType", "Ellipsis")  # besides those of Python


def scalar(node: Node, what: str = "text") -> Scalar:
    if not isinstance(node, Scalar):
        raise Mistake(node.location, f"expected {what}", "quote text that starts with [ or {")
    return node


def entries(node: Node | None) -> tuple[tuple[Scalar, Node], ...]:
    if node is None:
        return ()
    if not isinstance(node, Mapping):
        raise Mistake(node.location, "expected a mapping of 'key: value' entries")
    return node.entries


def items(node: Node | None) -> tuple[Node, ...]:
    if node is None:
        return ()
    if not isinstance(node, Sequence):
        raise Mistake(node.location, "expected a list")
    return node.items


def one_or_more(node: Node | None) -> tuple[Node, ...]:
    return (node,) if isinstance(node, Scalar | Mapping) else items(node)


def matching(text: Scalar, pattern: str, expected: str) -> list[Scalar]:
    """The groups of a regular expression that the whole text must match, each with its location."""
    if not (match := re.fullmatch(pattern, text.text, re.DOTALL)):
        raise Mistake(text.location, f"expected {expected}")
    return [text.part(*match.span(group + 1)) for group in range(match.re.groups)]


def identifier(node: Node, *, private: bool = False) -> str:
    """Names that end in an underscore are left to the generator."""
    text = scalar(node, "a name").text
    form = f"_?{NAME}" if private else NAME
    if not re.fullmatch(form, text) or text.endswith("_") or "__" in text:
        hint = "use letters, digits and single underscores between them"
        raise Mistake(node.location, f"'{text}' is not a valid name", hint)
    if keyword.iskeyword(text):
        raise Mistake(node.location, f"'{text}' is a Python keyword, and cannot be a name")
    if text in SCHEMA_KEYWORDS:
        problem = f"'{text}' is a keyword in torch's schemas, and cannot be a name"
        raise Mistake(node.location, problem)
    return text


def flag(node: Node) -> bool:
    text = scalar(node, "true or false").text.lower()
    if text not in ("true", "false"):
        raise Mistake(node.location, "expected true or false")
    return text == "true"


def choice(node: Node, choices: Collection[str], what: str = "choice") -> str:
    text = scalar(node).text
    if text not in choices:
        hint = suggestion(text, choices, listed=True)
        raise Mistake(node.location, f"unknown {what} '{text}'", hint)
    return text


def is_null(node: Node) -> bool:
    return isinstance(node, Scalar) and node.text.lower() in ("null", "none", "~", "")


class Fields:
    """A mapping whose keys are all known."""

    def __init__(self, node: Node, keys: Iterable[str], report: Report) -> None:
        self.location = node.location
        self._values: dict[str, Node] = {}
        self._meant: set[str] = set()
        keys = list(keys)
        for key, value in entries(node):
            if key.text in keys:
                self._values[key.text] = value
                continue
            hint = suggestion(key.text, keys, listed=True)
            self._meant.update(re.findall(r"'(\w+)'", hint))
            report.add(Mistake(key.location, f"unknown key '{key.text}'", hint))

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __getitem__(self, key: str) -> Node:
        if key in self._values:
            return self._values[key]
        if key in self._meant:
            raise AlreadyReported
        raise Mistake(self.location, f"the key '{key}' is missing")

    def get(self, key: str) -> Node | None:
        return self._values.get(key)

    def text(self, key: str) -> str:
        return scalar(self[key]).text.strip() if key in self else ""

    def flag(self, key: str) -> bool:
        return key in self and flag(self[key])

    def whole_number(self, key: str, default: int) -> int:
        if key not in self:
            return default
        (number,) = matching(scalar(self[key], "a number"), "([0-9]{1,9})", "a whole number")
        return int(number.text)

    def entries(self, key: str) -> tuple[tuple[Scalar, Node], ...]:
        return entries(self.get(key))

    def inherit(self, other: Fields, keys: Iterable[str]) -> None:
        self._values |= {key: other[key] for key in keys if key in other and key not in self}

    def refuse(self, keys: Iterable[str], reason: str) -> None:
        for key in keys:
            if key in self:
                raise Mistake(self[key].location, f"'{key}' {reason}")
