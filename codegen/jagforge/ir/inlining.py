"""Copies the program of a called op into its caller's, in the caller's names and types.

The callee's sizes become the caller's expressions, its temporaries get new names, and what only an
absent argument needs is left out. For `call: {op: "jagged_sum(rows, offsets)", into: totals}`, each
read of `values` in the callee becomes one of `rows`, and its check of `offsets` is dropped if the
caller's own `holds` has proven as much.

The front end runs this while it reads, as the callee's program is part of a call's type. Its host
statements give the sizes of the results, its checking steps give facts that the caller's next
steps use, and the checks of the caller's own declaration of a result go between its statements:
after the one that finds the size, and before the step that writes the result.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import reduce

from ..diagnostics import Location
from . import primitives as p
from .algebra import at_most, same
from .analysis import root_name
from .builder import Builder
from .draws import UNIFORM
from .expr import NON_NEGATIVE, Expr, Kind, node, rewrite, substitute, walk
from .graph import Bind, Check, CheckDType, Op, Statement, Total
from .simplify import simplified
from .sinks import SegmentReduce
from .step import Step, value_key
from .tensor import Contents, Role, Tensor
from .traverse import mapped


class Binding:
    """What a call passes. All dicts are by the callee's names, and hold the caller's values."""

    def __init__(self, builder: Builder, callee: Op) -> None:
        self.builder, self.callee = builder, callee
        self.values: dict[str, Expr] = {}
        self.tensors: dict[str, Tensor] = {}
        self.absent: set[str] = set()
        self.optional: set[str] = set()  # as the caller's own argument is
        self.entries: dict[str, tuple[Expr, ...]] = {}  # of lists whose length is a constant
        self.further: dict[str, tuple[Expr, ...]] = {}  # the sizes that fall under a `...`

    def list_of(self, name: str, entries: tuple[Expr, ...]) -> None:
        each = p.index("entry_", p.const(len(entries)))
        value = p.ZERO
        for number, entry in enumerate(entries):
            value = p.choice(p.test(p.EQ, each, p.const(number)), entry, value) if number else entry
        own = self.builder.unused(self.stem(name))
        self.builder.program.append(Bind(own, value, each))
        self.builder.list_lengths[own] = each.stop
        self.values[name], self.entries[name] = p.name(own, Kind.INTS), entries

    def stem(self, name: str) -> str:
        """What the caller's name for something of the callee's is made from."""
        return f"{self.callee.name.lstrip('_')}_{name.rstrip('_')}_"


def spread_out(sizes: tuple[Expr, ...], place: int, entries: tuple[Expr, ...]) -> tuple[Expr, ...]:
    return (*sizes[:place], *entries, *sizes[place + 1 :])


class Inliner:
    """The copied steps get `title` and `location`. Their variables avoid the `reserved` names, and
    each of their random numbers gets `number` as its first integer."""

    def __init__(
        self,
        binding: Binding,
        title: str,
        location: Location,
        reserved: Collection[str],
        number: int,
    ) -> None:
        self.number = number
        self.binding, self.builder, self.callee = binding, binding.builder, binding.callee
        self.title, self.location, self.reserved = title, location, reserved
        self.values, self.tensors = binding.values, dict(binding.tensors)
        self._locals: dict[str, str] = {}
        self._done: dict[Expr, Expr] = {}
        # Messages keep the callee's names, so they say whose those are if the caller has others.
        renamed = any(name != tensor.name for name, tensor in self.tensors.items())
        self._prefix = f"in {self.callee.name}, " if renamed else ""

    def run(self) -> None:
        for total in self.callee.totals:
            own = self.builder.unused(self.binding.stem(total.name))
            kind = Kind.INTS if total.count else Kind.INT
            self.values[total.name] = p.name(own, kind, NON_NEGATIVE)
        for statement in self.callee.program:
            if (copied := self.statement(statement)) is not None:
                self.builder.program.append(copied)
        # By now, the callee has checked the length of each list that was written out for it.
        for name in self.binding.entries.keys() & self.callee.lengths.keys():
            self.builder.list_lengths[self.values[name].name] = self.expr(self.callee.lengths[name])

    # Statements

    def statement(self, statement: Statement) -> Statement | None:
        """Its copy, if the caller needs one."""
        match statement:
            case CheckDType(tensor) if tensor.like and tensor.like.item_of:
                return CheckDType(replace(self.tensor(tensor), like=self.tensor(tensor.like)))
            case Check(value) if not self._measures_an_argument(value):
                check = mapped(statement, self.expr)
                return check if check.value.can_fail else None
            case Bind(name) if name not in self.values:
                return self._bind(statement)
            case Total(name):
                if statement.count:
                    self.builder.list_lengths[self.values[name].name] = self.expr(statement.count)
                return replace(mapped(statement, self.expr), name=self.values[name].name)
            case Step():
                return self._step(statement)
        return None

    def _measures_an_argument(self, check: Expr) -> bool:
        """The front end has compared shapes and dtypes, except those of the items of a list."""
        measured = (e.args[0].stripped for e in walk(check) if e.op in (p.SIZE, p.DIM, p.NUMEL))
        subjects = {root_name(subject) for subject in measured}
        tensors = (self.callee.tensors[name] for name in subjects)
        return bool(subjects) and not any(tensor.each for tensor in tensors)

    def _bind(self, bind: Bind) -> Bind | None:
        value, each = self.expr(bind.value), bind.each and self.expr(bind.each)
        if bind.free and not each and not any(e.op is p.SIZE for e in walk(value)):
            self.values[bind.name] = simplified(value)
            return None
        if bind.name in self.callee.tensors:  # the first item of a list
            return Bind(self.tensor(self.callee.tensors[bind.name]).name, value)
        name = self.builder.unused(self.binding.stem(bind.name))
        self.values[bind.name] = p.name(name, Kind.INTS if each else value.kind)
        if each:
            self.builder.list_lengths[name] = each.stop
        return Bind(name, value, each)

    def _step(self, step: Step) -> Step | None:
        if defined := step.sink.defines:
            name = self.builder.unused(self.binding.stem(defined.name))
            self.values[defined.name] = p.name(name, defined.kind)
        if simplified(self.expr(step.when)) is p.FALSE or self._is_proven(step):
            return None
        step = step.without([tensor for tensor in step.outputs if self.is_absent(tensor)])
        keys = {value_key(tensor): value_key(self.tensor(tensor)) for tensor in step.writes}
        if isinstance(sink := step.sink, SegmentReduce):
            renamed = tuple(replace(r, name=self._local(r.name)) for r in sink.reductions)
            keys |= {old.key: new.key for old, new in zip(sink.reductions, renamed, strict=True)}
            sink = replace(sink, own_reductions=renamed)
        functions = {
            name: function.with_values(
                lambda values: {keys.get(k, k): v for k, v in values.items()}
            )
            for name, function in step.functions.items()
        }
        kept = replace(step, sink=sink, functions=functions)
        copied = mapped(kept, self.expr, self._as_the_callee_sees)
        proven = {self.tensor(self.callee.tensors[name]).name: name for name in step.proves}
        for name, theirs in proven.items():
            if name not in self.builder.contents:
                self.builder.contents[name] = self._contents(theirs)
        title = f"{self.title} of {self.callee.name}: {step.title}"
        return replace(copied, title=title, location=self.location, proves=tuple(proven))

    def _is_proven(self, step: Step) -> bool:
        """Whether it only checks what the caller's own `holds` says of an argument."""
        if not step.proves or (name := step.proves[0]) not in self.binding.tensors:
            return False
        own, wanted = self.builder.contents.get(self.tensors[name].name), self.callee.contents[name]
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
        if tensor.name in self.binding.absent:
            return p.FALSE
        known = self.tensors.get(tensor.name)
        return known.when if known else simplified(self.expr(tensor.when))

    def is_absent(self, tensor: Tensor) -> bool:
        return self._when(tensor) is p.FALSE

    def tensor(self, theirs: Tensor) -> Tensor:
        """The caller's tensor. It comes into being where the callee first speaks of it."""
        if theirs.name not in self.tensors:
            made = self.new_tensor(self.callee.tensors[theirs.name])
            self.tensors[theirs.name] = self.builder.tensors[made.name] = made
        return self.tensors[theirs.name]

    def new_tensor(self, theirs: Tensor) -> Tensor:
        made = self.typed(theirs)
        return replace(made, name=self.builder.unused(self.binding.stem(theirs.name)))

    def typed(self, theirs: Tensor) -> Tensor:
        """A temporary of its type in the caller's terms, still under the callee's name."""
        if theirs.name in self.binding.absent:
            shape = (p.ZERO,) * len(theirs.shape)
            each = theirs.each and p.index(theirs.each.name, p.ZERO)
            return Tensor(theirs.name, theirs.dtypes[:1], shape, Role.TEMPORARY, p.FALSE, each=each)
        parts = {k: mapped(v, self.expr, self.tensor) for k, v in vars(theirs).items()}
        made = replace(Tensor(**parts), role=Role.TEMPORARY, when=self._when(theirs))
        if theirs.spread and (known := self.binding.entries.get(theirs.spread[1].name)) is not None:
            shape = spread_out(made.shape, theirs.spread[0], known)
            made = replace(made, shape=shape, spread=None)
        if (model := made.item_of or made.like) and not made.wide:
            made = replace(made, dtypes=model.dtypes)
        if model and made.trailing:
            further = self._further(theirs, made.each)
            made = replace(made, shape=(*made.shape, *further), trailing=model.trailing)
        return made

    def _further(self, theirs: Tensor, item: Expr | None) -> tuple[Expr, ...]:
        """The sizes under a `...` of the callee that the caller has names for."""
        if theirs.name in self.binding.tensors:
            each, sizes = self.tensors[theirs.name].each, self.binding.further[theirs.name]
            return tuple(substitute(s, {each.name: item or p.ZERO} if each else {}) for s in sizes)
        model = theirs.item_of or theirs.like
        return self._further(model, None if theirs.item_of else item) if model else ()

    def _as_the_callee_sees(self, theirs: Tensor) -> Tensor:
        """A sink counts rows by the dimensions of a spread list, which the caller may not have."""
        own = self.tensor(theirs)
        if theirs.spread is None or own.spread:
            return own
        further = self._further(theirs, None) if theirs.trailing else ()
        shape = (*map(self.expr, theirs.shape), *further)
        return replace(own, shape=shape, spread=(theirs.spread[0], self.expr(theirs.spread[1])))

    # Expressions

    def expr(self, theirs: Expr) -> Expr:
        if theirs not in self._done:
            self._done[theirs] = self._translated(theirs)
        return self._done[theirs]

    def _translated(self, e: Expr) -> Expr:
        if e.op is p.NAME:
            return self._name(e)
        if e.op is p.COLUMN:
            return self.builder.column(self.expr(e.stop))
        if e.op is p.INDEX:
            return p.index(self._local(e.name), self.expr(e.stop), self.expr(e.start))
        if e.op is p.GIVEN:
            return self._given(e.args[0].stripped)
        if e.op is p.UNWRAP and self._given(e.args[1].stripped).op is p.CONST:
            return self.expr(e.args[0])
        if e.op in (p.COUNT, p.PRODUCT) and (known := self._of_a_list(e)):
            return known
        if e.op.lazy and (first := _decided(self.expr(e.args[0]))).op is p.CONST:
            if e.op is p.IF:
                return self.expr(e.args[1 if first.value else 2])
            return self.expr(e.args[1]) if first.value == (e.op is p.AND) else first
        args = tuple(map(self.expr, e.args))
        if e.op is UNIFORM:  # so that two calls differ, as they would outside an op
            args = (args[0], p.const(self.number), *args[1:])
        value = self._prefix + e.value if e.op is p.GUARD else e.value
        return node(e.op, e.kind, *args, value=value, stated=e.stated)

    def _name(self, name: Expr) -> Expr:
        if name.name in self.callee.tensors:
            return self.tensor(self.callee.tensors[name.name]).ref
        if name.name in self.binding.absent and name.name not in self.values:
            if name.kind is not Kind.INTS:
                return p.blank(name)
            self.binding.list_of(name.name, ())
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
            taken = name in self.builder.names or name in self.reserved
            self._locals[name] = self.builder.unused(self.binding.stem(name)) if taken else name
        return self._locals[name]

    def _given(self, optional: Expr) -> Expr:
        name = optional.name
        if name in self.callee.tensors:
            theirs = self.callee.tensors[name]
            return p.FALSE if self.is_absent(theirs) else self._present(self.tensor(theirs))
        if name in self.binding.absent or self.binding.entries.get(name) == ():
            return p.FALSE
        is_list = optional.kind is Kind.INTS and name not in self.binding.entries
        may_be_absent = is_list or name in self.binding.optional
        return p.test(p.GIVEN, self.values[name]) if may_be_absent else p.TRUE

    @staticmethod
    def _present(tensor: Tensor) -> Expr:
        """An empty list counts as absent."""
        return p.test(p.GIVEN, tensor.whole) if tensor.is_list else tensor.present

    def _of_a_list(self, e: Expr) -> Expr | None:
        """A length or a product, in the words that the caller's shapes have for it."""
        theirs = e.args[0].stripped.name
        if theirs in self.binding.absent:
            return p.ZERO if e.op is p.COUNT else None
        if e.op is p.COUNT and theirs in self.binding.optional:
            return None  # it has no entries if it is absent, whatever its shape says
        if e.op is p.COUNT:
            own = self.expr(e.args[0]).stripped.name
            tensor = self.builder.tensors.get(own)
            return tensor.each.stop if tensor and tensor.each else self.builder.list_lengths[own]
        first, last = (simplified(self.expr(end)) for end in e.args[1:])
        entries = self.binding.entries.get(theirs)
        if entries is None or not first.op is last.op is p.CONST:
            return None
        taken = entries[max(first.value, 0) : max(last.value, 0)]
        is_exact = len(taken) < 2 or theirs not in (arg.name for arg in self.callee.args)
        if not is_exact:  # the product of a list that the caller writes out may overflow
            return None
        return reduce(p.mul, taken) if taken else p.ONE


def _implies(own: Contents, wanted: Contents, lengths: bool) -> bool:
    return (
        own.low >= wanted.low
        and (wanted.least is None or (own.least is not None and own.least >= wanted.least))
        and (own.ascending or not wanted.ascending)
        and (own.from_zero or not wanted.from_zero)
        and (bool(own.starts) == lengths or not (lengths or wanted.limit))
        and (not wanted.limit or bool(own.limit and at_most(own.limit, wanted.limit)))
        and (not wanted.total or bool(own.total and same(own.total, wanted.total)))
    )


def _decided(test: Expr) -> Expr:
    """Simplified without what tensors hold, as `distrust` may yet take those facts away."""
    return simplified(rewrite(test, lambda e: e.args[0] if e.op is p.HOLDS else e))
