"""Reads `call`: another op as a step. It has no sink, as the steps of that op take its place."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from dataclasses import replace

from ...diagnostics import Mistake
from ...ir import primitives as p
from ...ir.algebra import all_same, same
from ...ir.expr import Expr, Kind, rewrite
from ...ir.graph import KEY, Check, Statement
from ...ir.inlining import Inliner
from ...ir.printer import shown
from ...ir.simplify import holds, simplified, surely_run
from ...ir.step import Step
from ...ir.tensor import Role, Tensor
from ...nodes import Scalar
from .. import declarations, fields
from ..calls import written_arguments
from ..draws import key_of
from ..fitting import Fitting, same_dtype, same_rows, shape_text
from ..reader import Source
from ..step import Pattern, StepReader

UNUSED = "_"
MAX_STATEMENTS = 5000  # of an op, with its calls written out


def _read(step: StepReader) -> None:
    entry = step.entry
    entry.refuse(["for", "when", "cases", "require"], "does not apply to a call")
    source = Source(entry["op"])
    tree = source.tree
    if not isinstance(tree, ast.Call) or not isinstance(tree.func, ast.Name):
        raise source.mistake(tree, "expected a call, such as other_op(values, offsets)")
    callee = step.op.callee(source.part(tree.func))
    if packed := next((t for t in callee.tensors.values() if t.has_parts), None):
        text = f"'{callee.name}' cannot be a step, as '{packed.name}' has 'parts'"
        raise source.mistake(tree.func, text)

    names = [fields.scalar(node, "a name") for node in fields.one_or_more(entry.get("into"))]
    if len(names) != len(callee.results):
        hint = f"name each of {', '.join(r.name for r in callee.results)}, or write {UNUSED} for it"
        text = f"'{callee.name}' has {len(callee.results)} result(s)"
        raise Mistake(entry["into"].location, text, hint)
    into = {r.name: n for r, n in zip(callee.results, names, strict=True) if n.text != UNUSED}

    written, passes_on = written_arguments(source, tree, callee)
    fitting = Fitting(step.host, callee, source.part(tree))
    for param in callee.stated_args:
        if param.name in written:
            fitting.read(param, source.part(written[param.name]))
        else:
            fitting.leave_out(param, passes_on)
    if len(step.op.program) + len(callee.program) > MAX_STATEMENTS:
        raise Mistake(fitting.call.location, "with its calls written out, the op is too large")
    fitting.match_types()
    for param in (param for param in callee.mutables if param.name in fitting.tensors):
        own = fitting.tensors[param.name]
        if not any(step.op.values[name] is own.ref for name in step.op.mutable):
            raise fitting.misfit(param.name, "is no mutable argument", "must be")
        if sum(other is own for other in fitting.tensors.values()) > 1:
            raise fitting.misfit(param.name, "is passed twice", "is mutable")
    inliner = _CheckedCall(step, fitting, into)
    inliner.run()
    for name in into:
        inliner.tensor(callee.tensors[name])
    for theirs in (t for t in callee.tensors.values() if t.overwrites and not inliner.is_absent(t)):
        step.op.note_update(inliner.tensor(theirs))


class _CheckedCall(Inliner):
    """Compares each type of the callee with what the caller declares, as soon as it is known."""

    def __init__(self, step: StepReader, fitting: Fitting, into: Mapping[str, Scalar]) -> None:
        reserved = [at.text for at in into.values()]
        super().__init__(fitting, step.title, step.location, reserved, step.op.drawing_calls)
        if KEY in fitting.callee.tensors:
            self.tensors[KEY] = key_of(step.op)
            step.op.drawing_calls += 1
        self.step, self.op, self.fit = step, step.op, fitting
        self.into = into  # the caller's names for the callee's results
        self._unchecked = [name for name, tensor in fitting.tensors.items() if not tensor.each]

    def statement(self, statement: Statement) -> Statement | None:
        if isinstance(statement, Step):  # all sizes of the arguments have their names by then
            self._check_shapes(self._unchecked)
            self._unchecked = []
        copied = super().statement(statement)
        if isinstance(copied, Check):
            self._refuse_if_sure_to_fail(copied)
        return copied

    def new_tensor(self, theirs: Tensor) -> Tensor:
        if (at := self.into.get(theirs.name)) is None:
            return super().new_tensor(theirs)
        if self.is_absent(theirs):
            text = f"'{theirs.name}' is absent with these arguments"
            raise Mistake(at.location, text, f"write {UNUSED} for it")
        made = self.typed(theirs)
        if self.step.is_result(at.text):
            made = self._result(at, made)
        else:
            self.step.scope.fresh(at)
            made = replace(made, name=self.op.declare(at))
        self.op.add_tensor(made)
        return made

    def _check_shapes(self, names: list[str]) -> None:
        for name in names:
            param, own = self.callee.tensors[name], self.tensors[name]
            wanted = tuple(map(self.expr, param.extents))
            if not all_same(_if_given(wanted), _if_given(self.fit.stated[name])):
                raise self.fit.wrong_shape(name, wanted)
            if own.stored and not all_same(own.shape, view := tuple(map(self.expr, param.shape))):
                has = f"has the view {shape_text(own.shape)}"
                raise self.fit.misfit(name, has, f"needs {shape_text(view)}")

    def _refuse_if_sure_to_fail(self, check: Check) -> None:
        for guard in surely_run(check.value) if check.each is None else ():
            if holds(p.negation(simplified(guard.args[1]))):
                reason = guard.value.format(*(shown(simplified(e)) for e in guard.args[2:]))
                raise Mistake(self.fit.call.location, f"this call can never succeed: {reason}")

    def _result(self, at: Scalar, made: Tensor) -> Tensor:
        """A name that is new in the result's shape stands for the size that the call gives."""
        op, entry = self.op, self.step.results.entries.get(at.text)
        dims = declarations.dimensions(entry["shape"])[0] if entry and "shape" in entry else ()
        for dim, size in zip(dims, made.extents, strict=False):
            if (listed := re.fullmatch(r"(\w+)\[\w+\]", dim.text)) and size.stripped.op is p.ENTRY:
                dim, size = dim.part(*listed.span(1)), size.stripped.args[0].stripped
            elif size.kind is not Kind.INT:
                continue
            is_known = dim.text in op.declared or dim.text in self.step.scope.macros
            if dim.text.isidentifier() and not is_known:
                op.values[op.declare(dim)] = size
        own = self.step.result(at, viewed=True)
        gives = f"'{self.callee.name}' gives"
        if not same_dtype(own, made):
            source = made.dtype_source
            hint = f"declare it 'like: {source.name}'" if len(source.dtypes) > 1 else ""
            raise Mistake(at.location, f"{gives} another dtype than '{own.name}' has", hint)
        if own.packed or not _same_shape(own, made):
            given, stated = (shape_text(t.extents, t.trailing) for t in (made, own))
            if given == stated:
                given, stated = (f"{given} seen as {shape_text(t.shape)}" for t in (made, own))
            raise Mistake(at.location, f"{gives} the shape {given}, but '{own.name}' has {stated}")
        if self._conditions(own.when) != self._conditions(made.when):
            when = f"only if {shown(made.when)}" if made.optional else "always"
            raise Mistake(at.location, f"{gives} it {when}, unlike what '{own.name}' states")
        return own

    def _conditions(self, when: Expr) -> set[Expr]:
        """The parts of a condition, in terms of the caller's arguments so that two compare."""
        found = set()
        for part in p.conjuncts(when.plain):
            tensor = self.op.tensors.get(part.args[0].name) if part.op is p.GIVEN else None
            is_made = tensor is not None and tensor.role is not Role.ARGUMENT
            found |= self._conditions(tensor.when) if tensor and is_made else {part}
        return found


def _if_given(sizes: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """A size that only optional tensors have is 0 without them."""
    return tuple(simplified(rewrite(s, lambda e: p.TRUE if e.op is p.GIVEN else e)) for s in sizes)


def _same_shape(own: Tensor, made: Tensor) -> bool:
    if bool(own.each) != bool(made.each) or not same_rows(own, made):
        return False
    if own.each and made.each:
        items = own.shape_of_item(made.each)
        return same(own.each.stop, made.each.stop) and all_same(items, made.shape)
    pairs = ((own.shape, made.shape), (own.extents, made.extents))
    return all(all_same(_if_given(a), _if_given(b)) for a, b in pairs)


PATTERNS = {"call": Pattern(_read, ("op", "into"))}
