"""The JSON Schema of an op file, for editors. Its keys and choices are the checker's own."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from . import dtypes
from .frontend import arguments, holds, modules, op, replacements, results
from .frontend.include import FILE_KEYS, FORMAT, PACKAGE_KEYS
from .frontend.patterns import BUILT_IN, cumulative, user
from .frontend.step import TOTAL_KEYS
from .ir.graph import KINDS

Schema = dict[str, Any]

_TEXT: Schema = {"type": ["string", "number", "boolean", "null"]}
_FLAG: Schema = {"type": "boolean"}


def _list(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _named(value: Schema) -> Schema:
    return {"type": "object", "additionalProperties": value}


def _one_or_more(item: Schema) -> Schema:
    return {"anyOf": [item, _list(item)]}


def _entry(keys: Iterable[str], known: dict[str, Schema]) -> Schema:
    """Keys that are not `known` hold text, such as an expression."""
    properties = {key: known.get(key, _TEXT) for key in keys}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def json_schema() -> str:
    dtype = _one_or_more({"type": "string", "examples": [*dtypes.SETS, *dtypes.BY_NAME]})
    declared = {
        "type": {"enum": [name + mark for name in KINDS for mark in ("", "?")]},
        "dtype": dtype,
        "shape": _list(_TEXT),
        "view": _list(_TEXT),
        "holds": {"type": "string", "examples": holds.FORMS},
        **dict.fromkeys(("flat", "variant", "on_host", "mutable"), _FLAG),
    }
    in_step = {
        "for": _one_or_more(_TEXT),
        "into": _one_or_more(_TEXT),
        "cases": _list(_named(_TEXT)),
        **dict.fromkeys(("source", "into"), _one_or_more(_TEXT)),
        "total": _entry(TOTAL_KEYS, {}),
        **dict.fromkeys(("in_order", "reverse"), _FLAG),
        "sums": {"enum": [*cumulative.REACHES]},
        **dict.fromkeys("let require write copy add sum min max".split(), _named(_TEXT)),
        **dict.fromkeys(("update", "state", "next", "last"), _named(_TEXT)),
    }
    step = _entry(BUILT_IN, {name: _entry(p.keys, in_step) for name, p in BUILT_IN.items()})
    step |= {"additionalProperties": {"type": "object"}, "minProperties": 1, "maxProperties": 1}
    in_op = {
        "args": _named(_entry((*arguments.KEYS, "before"), declared)),
        "returns": _named(_entry((*results.KEYS, "before"), declared)),
        "steps": _list(step),
        "examples": _list(
            _entry(("args", "returns"), dict.fromkeys(("args", "returns"), _named({})))
        ),
        "returns_list": _FLAG,
        "backward": {"anyOf": [{"const": "derived"}, _named(_TEXT)]},
        **dict.fromkeys(("require", "let"), _named(_TEXT)),
    }
    in_pattern = {
        "values": _named({"enum": [*user.VALUE_TYPES]}),
        **dict.fromkeys(("sizes", "reads", "writes"), _list(_TEXT)),
    }
    in_file = {
        "format": {"enum": [int(FORMAT), FORMAT]},
        "include": _one_or_more({"anyOf": [{"type": "string"}, _entry(PACKAGE_KEYS, {})]}),
        "dtypes": _named(dtype),
        "patterns": _named(_entry(user.KEYS, in_pattern)),
        "ops": _named(_entry(op.KEYS, in_op)),
        "replacements": _named(_entry(replacements.KEYS, {})),
        "modules": _named(_entry(modules.KEYS, {})),
    }
    heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "jagforge ops"}
    # An included file needs no more than its format.
    whole = heading | _entry(FILE_KEYS, in_file) | {"required": ["format"]}
    return json.dumps(whole, indent=1) + "\n"
