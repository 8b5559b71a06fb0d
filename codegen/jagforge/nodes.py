"""Reads YAML into nodes that remember their line and column.

Scalars stay text: the field that holds one decides what it means, so `on` and `no` are ordinary
names, and no tag can run code.
"""

from __future__ import annotations

import codecs
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from .diagnostics import Location, Mistake, Report

MAX_BYTES = 8 << 20
MAX_DEPTH = 40
MAX_NODES = 1_000_000  # with aliases expanded

_LOOKALIKE = re.compile("[\u00a0\u200b\u2018\u2019\u201c\u201d\uff01-\uff5e]")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Scalar:
    text: str
    location: Location
    quoted: bool = False

    def locate(self, offset: int, width: int) -> Location:
        """Where a part of the text is, or the whole scalar if escapes or folding hide that."""
        start = self.location.column - 1 + self.quoted
        if self.location.source.startswith(self.text[: offset + width], start):
            return self.location.narrowed(self.quoted + offset, width)
        return self.location

    def part(self, start: int, end: int) -> Scalar:
        return Scalar(self.text[start:end], self.locate(start, end - start))


@dataclass(frozen=True)
class Sequence:
    items: tuple[Node, ...]
    location: Location


@dataclass(frozen=True)
class Mapping:
    entries: tuple[tuple[Scalar, Node], ...]
    location: Location

    def get(self, key: str) -> Node | None:
        return next((value for name, value in self.entries if name.text == key), None)


Node = Scalar | Sequence | Mapping


def load(path: Path, report: Report) -> Node:
    """The file's one document. A mistake that stops reading is raised; others go to `report`."""
    start = Location(str(path), 1, 1)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Mistake(start, f"cannot read the file: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise Mistake(start, f"the file is larger than {MAX_BYTES >> 20} MiB")
    text = report.texts[path] = _decode(data, start)
    return _Composer(str(path), text, report).document()


def _decode(data: bytes, start: Location) -> str:
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = data[: error.start].split(b"\n")
        at = Location(start.file, len(before), len(before[-1]) + 1)
        raise Mistake(at, "the file is not UTF-8 or UTF-16 text", "save it as UTF-8") from None
    return re.sub(r"\r\n?", "\n", text)


class _Composer:
    def __init__(self, file: str, text: str, report: Report) -> None:
        self._file = file
        self._text = text
        self._lines = re.split("[\n\x85\u2028\u2029]", text)
        self._report = report
        self._events: Iterator[Any] = iter(())
        self._anchors: dict[str, tuple[Node, int, int]] = {}
        self._count = 0
        self._deepest = 0

    def document(self) -> Node:
        if bad := yaml.reader.Reader.NON_PRINTABLE.search(self._text):
            before = self._text[: bad.start()].split("\n")
            at = Location(self._file, len(before), len(before[-1]) + 1)
            raise Mistake(at, f"the control character U+{ord(bad[0]):04X} is not allowed")
        self._events = yaml.parse(self._text, _LOADER)
        try:
            next(self._events)
            if isinstance(next(self._events), yaml.StreamEndEvent):
                raise Mistake(Location(self._file, 1, 1), "the file is empty")
            root = self._node(next(self._events), 0)
            next(self._events)
            if not isinstance(extra := next(self._events), yaml.StreamEndEvent):
                raise Mistake(self._at(extra.start_mark), "the file has more than one document")
        except yaml.MarkedYAMLError as error:
            raise self._syntax_mistake(error) from None
        return root

    def _syntax_mistake(self, error: yaml.MarkedYAMLError) -> Mistake:
        at = self._at(error.problem_mark)
        here = at.source[at.column - 1 : at.column]
        hint = ""
        if "\t" in at.source[: at.column]:
            hint = "indent with spaces, not tabs"
        elif at.source.startswith("```"):
            hint = "remove the Markdown fence around the YAML"
        elif odd := _LOOKALIKE.search("".join(self._lines[max(at.line - 2, 0) : at.line])):
            hint = f"is the {unicodedata.name(odd[0])} nearby meant to be a plain character?"
        elif here in ("[", "?") and "flow" in (error.context or ""):
            hint = f"inside {{...}} or [...], put quotes around text that has '{here}'"
        elif here == ":":
            hint = "put quotes around text that has ': ', or check the indentation"
        return Mistake(at, f"invalid YAML: {error.problem}", hint)

    def _at(self, start: Any, end: Any = None) -> Location:
        source = self._lines[start.line] if start.line < len(self._lines) else ""
        width = 1
        if end is not None:
            width = (end.column if end.line == start.line else len(source)) - start.column
        return Location(self._file, start.line + 1, start.column + 1, width, source)

    def _grow(self, at: Location, nodes: int, depth: int) -> None:
        self._count += nodes
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise Mistake(at, f"the YAML is nested more than {MAX_DEPTH} levels deep")
        if self._count > MAX_NODES:
            raise Mistake(at, f"the file expands to more than {MAX_NODES:,} values")

    def _node(self, event: Any, depth: int) -> Node:
        at = self._at(event.start_mark, event.end_mark)
        node: Node
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise Mistake(at, f"the anchor '{event.anchor}' is not defined above this alias")
            node, size, height = self._anchors[event.anchor]
            self._grow(at, size, depth + height)
            return node
        if event.tag not in (None, "!"):
            self._report.add(Mistake(at, f"YAML tags such as '{event.tag}' are not supported"))
        count, deepest, self._deepest = self._count, self._deepest, 0
        self._grow(at, 1, depth)
        if isinstance(event, yaml.ScalarEvent):
            node = Scalar(event.value, at, bool(event.style))
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Sequence(tuple(self._children(depth)), at)
        else:
            node = self._mapping(list(self._children(depth)), at)
        if event.anchor:
            self._anchors[event.anchor] = (node, self._count - count, self._deepest - depth)
        self._deepest = max(self._deepest, deepest)
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _mapping(self, children: list[Node], at: Location) -> Mapping:
        own: dict[str, tuple[Scalar, Node]] = {}
        merged: dict[str, tuple[Scalar, Node]] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key, Scalar):
                self._report.add(Mistake(key.location, "a key must be text", "put it in quotes"))
            elif key.text == "<<" and not key.quoted:
                for source in value.items if isinstance(value, Sequence) else (value,):
                    if not isinstance(source, Mapping):
                        raise Mistake(source.location, "only mappings can be merged with '<<'")
                    for entry in source.entries:
                        merged.setdefault(entry[0].text, entry)
            elif key.text in own:
                hint = f"the first is on line {own[key.text][0].location.line}"
                self._report.add(Mistake(key.location, f"duplicate key '{key.text}'", hint))
            else:
                own[key.text] = (key, value)
        return Mapping(tuple((merged | own).values()), at)
