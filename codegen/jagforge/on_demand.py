"""Derives and compiles the backward of a backward op, when autograd first needs it.

A generated package has the text of its op files for this. Each such op gets a package of its own,
whose op can be differentiated in the same way.
"""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from .check import read_spec
from .compile.cache import digest, write_files
from .derive import derive
from .derive.second import differentiable
from .diagnostics import Report, UserError
from .extension import cached_package, import_package
from .ir.expr import Expr
from .ir.formula import Apply, Formula, Item, OpCall, TypeOf, Upstream, Wanted
from .ir.graph import Op, Spec
from .passes import lowered

_OTHER_VERSION = "the package comes from another version of jagforge; generate it again"
_PREFIX = "_backward__"


@dataclass(frozen=True)
class Gradients:
    op: Op  # with the formulas that call the new op
    package: ModuleType | None  # None if they are all zero

    def __call__(
        self, args: Sequence[Any], upstream: Sequence[Any], wanted: Sequence[bool], checked: bool
    ) -> Any:
        """A `checked` call comes from within its own package's checked() block."""
        op, package = self.op, self.package
        values = {argument.name: value for argument, value in zip(op.args, args, strict=True)}
        coming = {result.name: grad for result, grad in zip(op.results, upstream, strict=True)}
        asked = {g.argument: flag for g, flag in zip(op.gradients, wanted, strict=True)}
        known: dict[Formula, Any] = {}

        def value(formula: Formula) -> Any:
            assert package is not None
            match formula:
                case Expr():
                    return values[formula.name]
                case TypeOf(name):
                    return package._gradients.type_of(values[name])
                case Upstream(result):
                    return coming[result]
                case Wanted(name):
                    return asked[name]
                case Item(of, index):
                    return value(of)[index]
                case Apply(function, operands):
                    return getattr(package._gradients, function)(*map(value, operands))
                case OpCall(name, operands) if formula not in known:
                    known[formula] = getattr(package._ops, name).default(*map(value, operands))
            return known[formula]

        with package._errors.checked() if package and checked else nullcontext():
            return [
                value(g.formula) if g.formula and asked[g.argument] else None for g in op.gradients
            ]


_built: dict[str, Gradients] = {}
_lock = threading.Lock()


def gradients_of(name: str, arguments: list[str], sources: Mapping[str, str]) -> Gradients:
    """For the backward op `name` of the package that was generated from `sources`."""
    key = digest(name.encode(), repr(sources).encode())
    with _lock:
        if key not in _built:
            spec = _read(sources)
            op, backward = derived_again(spec, name)
            if [arg.name for arg in op.args] != arguments[: len(op.args)]:  # the rest are residuals
                raise UserError(_OTHER_VERSION)
            package = None
            if backward:
                own = replace(
                    spec,
                    namespace=f"{spec.namespace}_{key}",
                    ops={backward.name: backward},
                    replacements=(),
                    modules=(),
                )
                package = import_package(cached_package(own))
            _built[key] = Gradients(op, package)
        return _built[key]


def derived_again(spec: Spec, name: str) -> tuple[Op, Op | None]:
    """The backward op `name`, with no residuals and with gradients, and the op that those call."""
    known = spec.ops.get(name)
    if known is None and name.startswith(_PREFIX):
        known = derived_again(spec, name.removeprefix(_PREFIX))[1]
    if known is None or known.recomputing is None:
        raise UserError(_OTHER_VERSION)
    op, report = known.recomputing, Report()
    with report.attempt():
        found = derive(op, [g.argument for g in known.gradients if g.formula], keep=False)
        if found.backward:
            lowered(found.backward)
    report.raise_mistakes()
    constant = (gradient for gradient in known.gradients if gradient.formula is None)
    whole = replace(op, gradients=(*found.gradients, *constant))
    backward = found.backward and differentiable(whole, found.backward, op_is_built=False)
    return replace(op, gradients=found.gradients), backward


def _read(sources: Mapping[str, str]) -> Spec:
    """The paths are relative to the folder of the first file, and may lead out of it."""
    depth = max(Path(name).parts.count("..") for name in sources)
    with tempfile.TemporaryDirectory(prefix="jagforge-") as temporary:
        folder = Path(temporary, *["_"] * depth)
        folder.mkdir(parents=True, exist_ok=True)
        write_files(folder, {name: text.encode() for name, text in sources.items()})
        spec = read_spec(folder / next(iter(sources)))
    if list(spec.sources.values()) != list(sources.values()):  # one is included by a full path
        raise UserError("its op files have changed since it was generated; generate it again")
    return replace(spec, sources=sources)
