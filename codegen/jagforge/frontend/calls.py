"""Matches the arguments in a call of an op to its parameters."""

from __future__ import annotations

import ast

from ..diagnostics import suggestion
from ..ir.graph import Op
from .reader import Source


def written_arguments(
    source: Source, tree: ast.Call, callee: Op
) -> tuple[dict[str, ast.expr], bool]:
    """By parameter, and whether a `...` follows the positional ones.

    That passes on whatever the caller has under the names of the other parameters.
    """
    positional = list(tree.args)
    passes_on = bool(positional) and source.part(positional[-1]).text == "..."
    positional = positional[:-1] if passes_on else positional
    params = [arg.name for arg in callee.stated_args]
    if len(positional) > len(params):
        raise source.mistake(tree, f"'{callee.name}' takes {len(params)} arguments")
    written = dict(zip(params, positional, strict=False))
    for keyword in tree.keywords:
        if keyword.arg not in params or keyword.arg in written:
            hint = suggestion(keyword.arg or "", set(params) - set(written))
            raise source.mistake(keyword, f"unexpected argument '{keyword.arg}'", hint)
        written[keyword.arg] = keyword.value
    return written, passes_on
