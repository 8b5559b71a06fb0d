"""Copies the program of a called op into its caller's, in the caller's names and types."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..diagnostics import Mistake
from ..ir import primitives as p
from ..ir.algebra import all_same, at_most, same
from ..ir.analysis import root_name
from ..ir.expr import NON_NEGATIVE, Expr, Kind, node, rewrite, substitute, walk
from ..ir.graph import Bind, Check, CheckDType, Statement, Total
from ..ir.printer import shown
from ..ir.simplify import holds, simplified, surely_run
from ..ir.step import Reduction, Sink, Step, value_key
from ..ir.tensor import Contents, Role, Tensor
from ..ir.traverse import mapped
from ..nodes import Scalar
from . import declarations
from .fitting import Fitting, product, same_dtype, same_rows, shape_text
from .step import StepReader

MAX_STATEMENTS = 5000  # of an op, with its calls written out


class Inliner:
    """`into` has the caller's names for the callee's results."""

    def __init__(self, step: StepReader, fitting: Fitting, into: Mapping[str, Scalar]) -> None:
        self.step, self.fit, self.into = step, fitting, into
        self.op, self.callee = step.op, fitting.callee
        self.values = fitting.values
        self.tensors = dict(fitting.tensors)
        self._locals: dict[str, str] = {}
        self._done: dict[Expr, Expr] = {}
        renamed = any(name != tensor.name for name, tensor in self.tensors.items())
        self._prefix = f"in {self.callee.name}, " * renamed  # of messages, which keep its names

    def run(self) -> None:
        if len(self.op.program) + len(self.callee.program) > MAX_STATEMENTS:
            raise Mistake(self.fit.call.location, "with its calls written out, the op is too large")
        self.fit.match_types()
        for total in self.callee.totals:
            own = self.op.unused(self.fit.stem(total.name))
            self.values[total.name] = p.name(
                own, Kind.INTS if total.count else Kind.INT, NON_NEGATIVE
            )
        unchecked = [name for name, tensor in self.tensors.items() if not tensor.each]
        for statement in self.callee.program:
            if isinstance(statement, Step):
                self._check_shapes(unchecked)
                unchecked = []
            if (copied := self._statement(statement)) is not None:
                self.op.program.append(copied)
        for name in self.fit.entries.keys() & self.callee.lengths.keys():  # as it has checked
            self.op.list_lengths[self.values[name].name] = self.expr(self.callee.lengths[name])
        for name in self.into:
            self.tensor(self.callee.tensors[name])

    # Statements

    def _statement(self, statement: Statement) -> Statement | None:
        match statement:
            case CheckDType(tensor) if tensor.like and tensor.like.item_of:
                return CheckDType(replace(self.tensor(tensor), like=self.tensor(tensor.like)))
            case Check(value) if not self._measures_an_argument(value):
                check = mapped(statement, self.expr)
                self._refuse_if_sure_to_fail(check)
                return check if check.value.can_fail else None
            case Bind(name) if name not in self.values:
                return self._bind(statement)
            case Total(name):
                if statement.count:
                    self.op.list_lengths[self.values[name].name] = self.expr(statement.count)
                return replace(mapped(statement, self.expr), name=self.values[name].name)
            case Step():
                return self._step(statement)
        return None

    def _measures_an_argument(self, check: Expr) -> bool:
        """Shapes and dtypes are compared here and now, except those of the items of a list."""
        measured = (e.args[0].stripped for e in walk(check) if e.op in (p.SIZE, p.DIM, p.NUMEL))
        subjects = {root_name(subject) for subject in measured}
        tensors = (self.callee.tensors[name] for name in subjects)
        return bool(subjects) and not any(tensor.each for tensor in tensors)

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

    def _bind(self, bind: Bind) -> Bind | None:
        value, each = self.expr(bind.value), bind.each and self.expr(bind.each)
        if bind.free and not each and not any(e.op is p.SIZE for e in walk(value)):
            self.values[bind.name] = simplified(value)
            return None
        if bind.name in self.callee.tensors:  # the first item of a list
            return Bind(self.tensor(self.callee.tensors[bind.name]).name, value)
        name = self.op.unused(self.fit.stem(bind.name))
        self.values[bind.name] = p.name(name, Kind.INTS if each else value.kind)
        if each:
            self.op.list_lengths[name] = each.stop
        return Bind(name, value, each)

    def _step(self, step: Step) -> Step | None:
        if defined := step.sink.defines:
            name = self.op.unused(self.fit.stem(defined.name))
            self.values[defined.name] = p.name(name, defined.kind)
        if simplified(self.expr(step.when)) is p.FALSE or self._is_proven(step):
            return None
        writes = tuple(tensor for tensor in step.writes if not self._is_absent(tensor))
        keys = {value_key(t): "" for t in step.writes}
        keys |= {value_key(t): value_key(self.tensor(t)) for t in writes}
        keys |= {r.key: self._reduction(r).key for r in step.sink.reductions}
        functions = {}
        for name, function in step.functions.items():
            cases = (
                replace(c, values={own: v for k, v in c.values.items() if (own := keys.get(k, k))})
                for c in function.cases
            )
            functions[name] = replace(function, cases=tuple(cases))
        kept = replace(step, sink=self._sink(step.sink), writes=writes, functions=functions)
        copied = mapped(kept, self.expr, self._as_the_callee_sees)
        proven = {self.tensor(self.callee.tensors[name]).name: name for name in step.proves}
        for name, theirs in proven.items():
            if name not in self.op.contents:
                self.op.contents[name] = self._contents(theirs)
        title = f"{self.step.title} of {self.callee.name}: {step.title}"
        return replace(copied, title=title, location=self.step.location, proves=tuple(proven))

    def _sink(self, sink: Sink) -> Sink:
        """Without the moves and stores of results that this call never has."""

        def kept(items: tuple[Any, ...]) -> tuple[Any, ...]:
            present = (i for i in items if not (hasattr(i, "target") and self._is_absent(i.target)))
            return tuple(self._reduction(i) if isinstance(i, Reduction) else i for i in present)

        changes = {
            key: kept(items) for key, items in vars(sink).items() if isinstance(items, tuple)
        }
        return replace(sink, **changes)  # type: ignore[type-var]

    def _reduction(self, reduction: Reduction) -> Reduction:
        return replace(reduction, name=self._local(reduction.name))

    def _is_proven(self, step: Step) -> bool:
        """Whether it only checks what the caller's own `holds` says of an argument."""
        if not step.proves or (name := step.proves[0]) not in self.fit.tensors:
            return False
        own, wanted = self.op.contents.get(self.tensors[name].name), self.callee.contents[name]
        if own is None or not _implies(own, self._facts(name), bool(wanted.starts)):
            return False
        if wanted.starts and own.starts:
            self.tensors[wanted.starts.name] = own.starts
        return True

    def _facts(self, name: str) -> Contents:
        """What the callee knows of a tensor, for an item under the caller's variable."""
        facts = mapped(replace(self.callee.contents[name], starts=None), self.expr)
        theirs, own = self.callee.tensors[name].each, self.tensor(self.callee.tensors[name]).each
        if theirs is None or own is None:
            return facts
        return mapped(facts, lambda e: substitute(e, {self._local(theirs.name): own}))

    def _contents(self, name: str) -> Contents:
        starts = self.callee.contents[name].starts
        return replace(self._facts(name), starts=starts and self.tensor(starts))

    # Tensors

    def _when(self, tensor: Tensor) -> Expr:
        if tensor.name in self.fit.absent:
            return p.FALSE
        known = self.tensors.get(tensor.name)
        return known.when if known else simplified(self.expr(tensor.when))

    def _is_absent(self, tensor: Tensor) -> bool:
        return self._when(tensor) is p.FALSE

    def tensor(self, theirs: Tensor) -> Tensor:
        """The caller's tensor. It comes into being where the callee first speaks of it."""
        if (name := theirs.name) in self.tensors:
            return self.tensors[name]
        op, at = self.op, self.into.get(name)
        if at and self._is_absent(theirs):
            raise Mistake(at.location, f"'{name}' is absent with these arguments", "write _ for it")
        made = self._typed(self.callee.tensors[name])
        if at and self.step.is_result(at.text):
            made = self._result(at, made)
        elif at:
            self.step.scope.fresh(at)
            made = replace(made, name=op.declare(at))
        else:
            made = replace(made, name=op.unused(self.fit.stem(name)))
        self.tensors[name] = op.tensors[made.name] = made
        if at:
            op.add_tensor(made)
        return made

    def _typed(self, theirs: Tensor) -> Tensor:
        if theirs.name in self.fit.absent:
            shape = (p.ZERO,) * len(theirs.shape)
            each = theirs.each and p.index(theirs.each.name, p.ZERO)
            return Tensor(theirs.name, theirs.dtypes[:1], shape, Role.TEMPORARY, p.FALSE, each=each)
        parts = {k: mapped(v, self.expr, self.tensor) for k, v in vars(theirs).items()}
        made = replace(Tensor(**parts), role=Role.TEMPORARY, when=self._when(theirs))
        if theirs.spread and (known := self.fit.entries.get(theirs.spread[1].name)) is not None:
            shape = self.fit.spread_out(made.shape, theirs.spread[0], known)
            made = replace(made, shape=shape, spread=None)
        if (model := made.item_of or made.like) and not made.wide:
            made = replace(made, dtypes=model.dtypes)
        if model and made.trailing:
            further = self._further(theirs, made.each)
            made = replace(made, shape=(*made.shape, *further), trailing=model.trailing)
        return made

    def _further(self, theirs: Tensor, item: Expr | None) -> tuple[Expr, ...]:
        """The sizes under a `...` of the callee that the caller has names for."""
        if theirs.name in self.fit.tensors:
            each, sizes = self.tensors[theirs.name].each, self.fit.further[theirs.name]
            return tuple(substitute(s, {each.name: item or p.ZERO} if each else {}) for s in sizes)
        model = theirs.item_of or theirs.like
        return self._further(model, None if theirs.item_of else item) if model else ()

    def _as_the_callee_sees(self, theirs: Tensor) -> Tensor:
        """A sink counts rows by the dimensions of a spread list, which the caller may not have."""
        own = self.tensor(theirs)
        if theirs.spread is None or own.spread:
            return own
        shape = (*map(self.expr, theirs.shape), *self._further(theirs, None) * theirs.trailing)
        return replace(own, shape=shape, spread=(theirs.spread[0], self.expr(theirs.spread[1])))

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
            hint = f"declare it 'like: {source.name}'" if source.dtypes[1:] else ""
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
        """In terms of the caller's arguments."""
        found = set()
        for part in p.conjuncts(when.plain):
            tensor = self.op.tensors.get(part.args[0].name) if part.op is p.GIVEN else None
            is_made = tensor is not None and tensor.role is not Role.ARGUMENT
            found |= self._conditions(tensor.when) if tensor and is_made else {part}
        return found

    # Expressions

    def expr(self, theirs: Expr) -> Expr:
        if theirs not in self._done:
            self._done[theirs] = self._translated(theirs)
        return self._done[theirs]

    def _translated(self, e: Expr) -> Expr:
        if e.op is p.NAME:
            return self._name(e)
        if e.op is p.COLUMN:
            return self.op.column(self.expr(e.stop))
        if e.op is p.INDEX:
            return p.index(self._local(e.name), self.expr(e.stop), self.expr(e.start))
        if e.op is p.GIVEN:
            return self._given(e.args[0].stripped)
        if e.op is p.UNWRAP and self._given(e.args[1].stripped).op is p.CONST:
            return self.expr(e.args[0])
        if e.op in (p.COUNT, p.PRODUCT) and (known := self._of_a_list(e)):
            return known
        if e.op.lazy and (first := simplified(self.expr(e.args[0]))).op is p.CONST:
            if e.op is p.IF:
                return self.expr(e.args[1 if first.value else 2])
            return self.expr(e.args[1]) if first.value == (e.op is p.AND) else first
        args = tuple(map(self.expr, e.args))
        value = self._prefix + e.value if e.op is p.GUARD else e.value
        return node(e.op, e.kind, *args, value=value, stated=e.stated)

    def _name(self, name: Expr) -> Expr:
        if name.name in self.callee.tensors:
            return self.tensor(self.callee.tensors[name.name]).ref
        if name.name in self.fit.absent and name.name not in self.values:
            if name.kind is not Kind.INTS:
                return p.blank(name)
            self.fit.list_of(name.name, ())
        if name.name not in self.values:
            return p.name(self._local(name.name), name.kind, name.stated)
        value = self.values[name.name]
        if name.stated is None or value.low >= name.low:
            return value
        if value.stripped.op is p.NAME:  # by now, the callee has checked the range that it states
            return p.name(value.stripped.name, value.kind, name.stated)
        return p.assume(value, p.test(p.GE, value, p.const(name.low)))

    def _local(self, name: str) -> str:
        """A variable of a step keeps its name, unless the caller has a use for that."""
        if name not in self._locals:
            ours = (*self.op.names, *(n.text for n in self.into.values()))
            self._locals[name] = self.op.unused(self.fit.stem(name)) if name in ours else name
        return self._locals[name]

    def _given(self, optional: Expr) -> Expr:
        name = optional.name
        if name in self.callee.tensors:
            theirs = self.callee.tensors[name]
            return p.FALSE if self._is_absent(theirs) else self._present(self.tensor(theirs))
        if name in self.fit.absent or self.fit.entries.get(name) == ():
            return p.FALSE
        is_list = optional.kind is Kind.INTS and name not in self.fit.entries
        return (
            p.test(p.GIVEN, self.values[name]) if is_list or name in self.fit.optional else p.TRUE
        )

    @staticmethod
    def _present(tensor: Tensor) -> Expr:
        """An empty list counts as absent."""
        return p.test(p.GIVEN, tensor.whole) if tensor.is_list else tensor.present

    def _of_a_list(self, e: Expr) -> Expr | None:
        """A length or a product, in the words that the caller's shapes have for it."""
        theirs = e.args[0].stripped.name
        if theirs in self.fit.absent:
            return p.ZERO if e.op is p.COUNT else None
        if e.op is p.COUNT and theirs in self.fit.optional:
            return None  # it has no entries if it is absent, whatever its shape says
        if e.op is p.COUNT:
            own = self.expr(e.args[0]).stripped.name
            tensor = self.op.tensors.get(own)
            return tensor.each.stop if tensor and tensor.each else self.op.list_lengths[own]
        first, last = (simplified(self.expr(end)) for end in e.args[1:])
        entries = self.fit.entries.get(theirs)
        if entries is None or not first.op is last.op is p.CONST:
            return None
        taken = entries[max(first.value, 0) : max(last.value, 0)]
        is_exact = len(taken) < 2 or theirs not in (arg.name for arg in self.callee.args)
        return product(taken) if is_exact else None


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


def _implies(own: Contents, wanted: Contents, lengths: bool) -> bool:
    return (
        own.low >= wanted.low
        and (wanted.least is None or (own.least is not None and own.least >= wanted.least))
        and own.ascending >= wanted.ascending
        and own.from_zero >= wanted.from_zero
        and (bool(own.starts) == lengths or not (lengths or wanted.limit))
        and (not wanted.limit or bool(own.limit and at_most(own.limit, wanted.limit)))
        and (not wanted.total or bool(own.total and same(own.total, wanted.total)))
    )
