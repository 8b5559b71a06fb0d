"""An op's host program as Python: its fake function, which checks sizes and makes empty results."""

from __future__ import annotations

from collections.abc import Iterator

from .. import dtypes
from ..ir import primitives as p
from ..ir.expr import Expr, Kind
from ..ir.graph import Allocate, Bind, Check, CheckDType, Op, Statement, Total, reads
from ..ir.tensor import Role, Tensor
from ..kernel.functions import lower_check
from ..kernel.names import names_of
from .autograd import MISSING_KEY, draws_own_key
from .cpp import indented
from .python import PythonPrinter, binds_for


class FakeFunction:
    def __init__(self, op: Op) -> None:
        self.op, self._names = op, names_of(op)
        self._symbolic, self._plain = PythonPrinter(op, True), PythonPrinter(op, False)
        tested = [s.value for s in op.program if isinstance(s, Check | Bind)]
        tested += [s.tensor.when for s in op.program if isinstance(s, Allocate)]
        tested += [s.tensor.whole for s in op.program if isinstance(s, CheckDType)]
        self._tested = frozenset().union(*(value.reads for value in tested))
        always = [s for s in op.program if isinstance(s, CheckDType) or self._makes(s)]
        totals = [s for s in op.program if isinstance(s, Total)]
        self._seen = self._tested.union(*map(reads, (*always, *totals)))
        always += [total for total in totals if total.name in self._seen]
        self._needed = binds_for(op, (name for statement in always for name in reads(statement)))

    @property
    def capturable(self) -> bool:
        """Whether Inductor may put the op in a CUDA graph, which replays none of the host's work.

        It leaves out by itself a call that waits for a size which the caller could have given, if
        this function then makes a symbol for that size.
        """
        waits = (t for t in self.op.totals if t.waits_on_cuda)
        return not any(arg.on_host for arg in self.op.args) and all(
            total.is_given is not p.FALSE and total.name in self._seen for total in waits
        )

    @property
    def body(self) -> Iterator[str]:
        op, checking = self.op, False
        on_device = ", ".join(arg.name for arg in op.args if not arg.on_host)
        yield f'_device, _known = _support.survey("{op.label}", {on_device})'
        for arg in (arg for arg in op.args if arg.on_host):
            yield f'_known = _support.survey_host("{op.label}", {arg.name}, _device) and _known'
        yield from (f"{a.name} = _support.filled_out({a.name})" for a in op.args if a.hollow)
        for arg in op.mutables:
            yield f'_support.require_contiguous("{op.label}", "{arg.name}", {arg.name})'
        if op.draws is not p.FALSE and not draws_own_key(op):
            yield f"if {self._plain.lacks_key}:"
            yield f'    _support.fail("{op.label}: {MISSING_KEY}")'
        for statement in op.program:
            if lines := list(self._for_checks(statement)):
                if not checking:
                    yield "if _known:"
                yield from indented(lines, 4)
                checking = True
            elif lines := list(self._always(statement)):
                yield from lines
                checking = False
        results = ", ".join(result.name for result in op.results) or "None"
        yield f"return _support.present([{results}])" if op.returns_list else f"return {results}"

    def _for_checks(self, statement: Statement) -> Iterator[str]:
        """What runs only if all sizes are plain integers."""
        plain = self._plain
        match statement:
            case Bind(name) if statement not in self._needed and name not in plain.hidden:
                yield plain.bind(statement)
            case Check(value, each) if plain.sees(value, *(each.args if each else ())):
                lines = list(plain.lines(lower_check(value, self._names)))
                if each and lines:
                    yield f"for {each.name} in _range({plain(each.stop)}):"
                yield from indented(lines, 4 if each else 0)

    def _always(self, statement: Statement) -> Iterator[str]:
        py, name = self._symbolic, self.op.label
        match statement:
            case CheckDType(tensor, when) if tensor.like or tensor.dtypes != dtypes.ALL:
                allowed = [dtype.name for dtype in tensor.dtypes]
                choices = f"[_support.dtype_name({tensor.like.name})]" if tensor.like else allowed
                check = (
                    f'_support.require_dtype("{name}", "{tensor.name}", {tensor.name}, {choices})'
                )
                if when is p.TRUE:
                    yield check
                elif py.sees(when):
                    yield from (f"if {py(when)}:", f"    {check}")
            case Bind(first, value) if value.op is p.ITEM:
                items = value.args[0].stripped.name
                yield f'{first} = _support.first_of("{name}", "{items}", {items})'
            case Bind() if statement.name not in py.hidden:
                yield py.bind(statement)
            case Total(size, _, given, is_given, count) if size in self._seen:
                passed = (
                    py(given) if py.sees(given, is_given) and is_given is not p.FALSE else "None"
                )
                if passed != "None" and is_given is not p.TRUE:
                    passed = f"{py.operand(given, 2)} if {py.operand(is_given, 2)} else None"
                if count:
                    yield f'{size} = _support.totals("{name}", {passed}, {py(count)}, _device)'
                    yield f"_known = _known and _support.all_known({size})"
                else:
                    yield f'{size} = _support.total("{name}", {passed}, _device)'
                    yield f"_known = _known and _support.known({size})"
            case Allocate(tensor) if self._makes(statement):
                yield f"{tensor.name} = {self._made(tensor)}"

    def _makes(self, statement: Statement) -> bool:
        """It makes the results, and of the temporaries only those that the host looks at."""
        if not isinstance(statement, Allocate):
            return False
        return statement.tensor.role is Role.RESULT or statement.tensor.name in self._tested

    def _size(self, size: Expr) -> str:
        if not self._symbolic.sees(size):
            return f'_support.total("{self.op.label}", None, _device)'
        return f"*{self._symbolic(size)}" if size.kind is Kind.INTS else self._symbolic(size)

    def _made(self, tensor: Tensor) -> str:
        if tensor.overwrites:
            return tensor.original.name
        py, sizes, like = self._symbolic, [*map(self._size, tensor.extents)], tensor.like
        wide = tensor.wide
        while like and like.role is Role.TEMPORARY:  # which a fake function does not make
            wide, like = wide or like.wide, like.like
        dtype = f"_torch.{tensor.dtypes[0].name}"
        if like:
            model = like.name + (f"[{tensor.each.name}]" if tensor.each and like.is_list else "")
            dtype = f"_support.wide({model})" if wide else f"{model}.dtype"
            if tensor.trailing:
                sizes.append(f"*{model}.shape[{py(like.rank)}:]")
        made = f"_torch.empty([{', '.join(sizes)}], dtype={dtype}, device=_device)"
        if tensor.each and tensor.is_list:
            made = f"[{made} for {tensor.each.name} in _range({py(tensor.each.stop)})]"
        absent = "[]" if tensor.is_list else "None"
        return f"{made} if {py.operand(tensor.when, 2)} else {absent}" if tensor.optional else made
