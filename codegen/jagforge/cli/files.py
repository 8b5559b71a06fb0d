"""The commands that only read and write files."""

from __future__ import annotations

import re
import sys
from argparse import Namespace
from collections.abc import Callable

from ..check import read_spec
from ..compat import breaks
from ..diagnostics import UserError
from ..frontend.file import is_free_namespace
from ..ir.graph import Spec
from ..paths import TEMPLATES
from ..schema import json_schema
from ..selection import find_op, only

Command = Callable[[Namespace], int | None]


def chosen(options: Namespace) -> Spec:
    return only(read_spec(options.file), options.ops)


def init(options: Namespace) -> None:
    """Write a small working op to start from."""
    namespace = "_".join(re.findall(r"[a-z0-9]+", options.dir.resolve().name.lower()))
    namespace = namespace.removesuffix("_ops")
    if not is_free_namespace(namespace) or namespace == "jagforge":
        namespace = "my"
    contents = {
        options.dir / name: (TEMPLATES / "starter" / name)
        .read_text()
        .replace("NAMESPACE", namespace)
        for name in ("ops.yaml", "reference.py")
    }
    contents[options.dir / "ops.schema.json"] = json_schema()
    if present := [str(path) for path in contents if path.exists() or path.is_symlink()]:
        raise UserError(f"{', '.join(present)}: already there; init does not replace a file")
    options.dir.mkdir(parents=True, exist_ok=True)
    for path, text in contents.items():
        path.write_text(text)
        print(f"wrote {path}")
    print(f"next: jagforge test {options.dir / 'ops.yaml'}")


def check(options: Namespace) -> None:
    """Report every mistake in a file."""
    spec = read_spec(options.file)
    count = sum(op.owner is None for op in spec.ops.values())
    for warning in spec.warnings:
        print(warning, file=sys.stderr)
    print(f"{options.file}: {count} {'op' if count == 1 else 'ops'}, no mistakes")


def generate(options: Namespace) -> None:
    """Write the package of a file's ops, with its C++ and CUDA sources.

    Only files that differ are written, and only files that jagforge wrote are replaced.
    """
    from ..generate import changes_for

    directory = options.out or options.file.parent / "generated"
    changes = changes_for(
        chosen(options), directory, options.docs, options.backends or ("cpu", "cuda")
    )
    changes.apply()
    print(f"{changes.package}: {len(changes.paths)} files changed")


def explain(options: Namespace) -> None:
    """Show an op's graph, its schedules and its host waits."""
    from ..explain import explain

    spec = read_spec(options.file)
    op = find_op(spec, options.op)
    print(explain(spec, op, checks=options.checks, device=options.statements))


def compat(options: Namespace) -> int:
    """Fail if NEW would break callers of OLD, or models that were saved with it."""
    found = breaks(read_spec(options.old), read_spec(options.new))
    lines = [f"{options.new}: {text}" for text in found]
    print("\n".join(lines) or f"{options.new} keeps every declaration of {options.old}")
    return int(bool(found))


def schema(_: Namespace) -> None:
    """Print the JSON Schema of op files, for an editor."""
    print(json_schema(), end="")
