"""An op's `autograd.Function`: what it tracks and saves, and how it runs the formulas."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeGuard

from ..ir import primitives as p
from ..ir.dependence import left_out, sources
from ..ir.expr import Expr
from ..ir.formula import (
    ON_DEMAND,
    Apply,
    Constant,
    Formula,
    Gradient,
    Item,
    OpCall,
    Saved,
    TypeOf,
    Upstream,
    Wanted,
)
from ..ir.graph import KEY, Argument, Op, Result, Spec, Total, result_of_size, results_of_sizes
from .cpp import indented
from .python import PythonPrinter, binds_for

MISSING_KEY = f"this call draws random numbers, so it needs the {KEY} of the forward pass"


def draws_own_key(op: Op) -> bool:
    """A private op serves a gradient, which must have the numbers of the forward."""
    return op.draws is not p.FALSE and not op.label.startswith("_")


def _runs_an_op(part: Formula) -> TypeGuard[OpCall | Apply]:
    return isinstance(part, OpCall) or (isinstance(part, Apply) and part.function == ON_DEMAND)


class AutogradFunction:
    def __init__(self, spec: Spec, op: Op) -> None:
        self.op = op
        self.keeper = spec.ops[op.keeper] if op.keeper else op
        self._py = PythonPrinter(op, symbolic=True)
        self._given = {g.argument: g for g in op.gradients if g.formula is not None}
        self._left_out = left_out(op)
        self._tracked = list(dict.fromkeys([*self._given, *(name for name, _ in self._left_out)]))
        parts = [part for gradient in self._given.values() for part in gradient.parts]
        names = {name for part in parts if isinstance(part, Expr) for name in part.reads}
        self._types = list(dict.fromkeys(t.argument for t in parts if isinstance(t, TypeOf)))
        names |= {f"_type_{name}" for name in self._types}
        self._saved = sorted(names | {part.result for part in parts if isinstance(part, Saved)})
        whole = (g for g in self._given.values() if not g.per_item)
        calls = [part for g in whole for part in g.parts if _runs_an_op(part)]
        shared = dict.fromkeys(call for call in calls if calls.count(call) > 1)
        self._shared = {call: f"_shared{number}" for number, call in enumerate(shared, 1)}

    @property
    def has_floating_result(self) -> bool:
        return any(result.tensor.is_floating for result in self.op.results)

    @property
    def lacks_key(self) -> str:
        """The test for when a key must be drawn, or nothing if that is never."""
        return PythonPrinter(self.op, symbolic=False).lacks_key if draws_own_key(self.op) else ""

    @property
    def tracked(self) -> str:
        """The arguments that can have a gradient, as a list in which some are lists."""
        return f"[{', '.join(self._tracked)}]"

    @property
    def returned(self) -> str:
        """The op's results, from the list that `_gradients.apply` gives."""
        if self.op.returns_list:
            return "_support.present(_results)"
        return "(*_results,)" if self.op.results[1:] else "_results[0]"

    def _is_tensor(self, name: str) -> bool:
        declared: tuple[Argument | Result, ...] = (*self.op.args, *self.keeper.results)
        return any(entry.name == name and entry.type.startswith("Tensor") for entry in declared)

    def _found(self, total: Total) -> str:
        """A size that the op has found, or a list of them, as its results tell it."""
        if total.count is None:
            return f"{result_of_size(self.keeper, total.name)}.size(0)"
        sizes = (
            f"_item.size({dim}) for _item in {t.name}" if t.is_list else f"{t.name}.size({dim})"
            for t, dim in results_of_sizes(self.keeper, total)
        )
        return f"[{', '.join(sizes)}]"

    @property
    def forward(self) -> Iterator[str]:
        op, keeper, found = self.op, self.keeper, sources(self.op)
        call = f"_gradients.recorded(_op_{keeper.name}, *_call)"
        names = ", ".join(result.name for result in keeper.results)
        yield f"{names}, *_ = [*{call}, None]" if keeper.returns_list else f"{names} = {call}"
        for total in (total for total in op.totals if total.name in self._saved):
            yield f"{total.name} = {self._found(total)}"
        yield from (f"_type_{name} = _gradients.type_of({name})" for name in self._types)
        yield from map(self._py.bind, binds_for(op, self._saved))
        tensors, values = (
            [n for n in self._saved if self._is_tensor(n) == t] for t in (True, False)
        )
        yield f"_gradients.save(_ctx, [{', '.join(tensors)}], [{', '.join(values)}])"
        yield "return _gradients.outputs("
        yield "    _ctx, _call,"
        for result in op.results:
            reached = found.get(result.tensor.ref.name, frozenset())
            stated = {name for name, g in self._given.items() if result.name in g.upstreams}
            own = [name for name in self._tracked if name in reached | stated]
            itemwise = all(n in self._given and result.name in self._given[n].per_item for n in own)
            yield f"    ({result.name}, [{', '.join(own)}], {itemwise and result.tensor.is_list}),"
        yield ")"

    @property
    def backward(self) -> Iterator[str]:
        op = self.op
        saved = sorted(self._saved, key=lambda name: not self._is_tensor(name))
        yield f"[{', '.join(saved)}] = _gradients.saved(_ctx)"
        grads = ", ".join(f"_grad_{result.name}" for result in op.results)
        yield f"[{grads}] = _gradients.regroup(_grads, _ctx.result_layout)"
        wanted = ", ".join(f"_wanted_{name}" for name in self._tracked)
        yield f"[{wanted}] = _gradients.wanted(_ctx)"
        for argument, result in self._left_out:
            tests = (f"_gradients.has_any({n})" for n in (f"_wanted_{argument}", f"_grad_{result}"))
            yield f"if {' and '.join(tests)}:"
            yield f'    _gradients.no_gradient("{op.name}", "{argument}", "{result}")'
        for call, name in self._shared.items():
            users = (
                self._runs(g) for g in self._given.values() if call in g.parts and not g.per_item
            )
            yield f"if {' or '.join(dict.fromkeys(users))}:"
            yield f"    {name} = {self._call(call, frozenset())}"
        for name in self._tracked:
            yield f"_of_{name} = None"
            if gradient := self._given.get(name):
                yield from (f"if {self._runs(gradient)}:", *indented([self._gradient(gradient)], 4))
        yield f"return _gradients.gradients(_ctx, [{', '.join(f'_of_{n}' for n in self._tracked)}])"

    def _runs(self, gradient: Gradient) -> str:
        tensors = (self.op.tensor(name) for name in (gradient.argument, *gradient.upstreams))
        wanted, *coming = (tensor is not None and tensor.is_list for tensor in tensors)
        tests = [
            f"_gradients.has_any(_grad_{name})" if is_list else f"_grad_{name} is not None"
            for name, is_list in zip(gradient.upstreams, coming, strict=True)
        ]
        own = (
            f"_gradients.has_any(_wanted_{gradient.argument})"
            if wanted
            else f"_wanted_{gradient.argument}"
        )
        return f"{own} and " + (f"({' or '.join(tests)})" if tests[1:] else tests[0])

    def _gradient(self, gradient: Gradient) -> str:
        assert gradient.formula is not None
        name, text = gradient.argument, self._formula(gradient.formula, gradient.per_item)
        if gradient.per_item:
            text = f"_gradients.item_gradients(_wanted_{name}, lambda _pick: {text})"
        return f"_of_{name} = {text}"

    def _call(self, call: OpCall | Apply, picked: frozenset[str]) -> str:
        callee = (
            f"_ops.{call.op}.default" if isinstance(call, OpCall) else f"_gradients.{call.function}"
        )
        return f"{callee}({', '.join(self._formula(arg, picked) for arg in call.args)})"

    def _formula(self, formula: Formula, picked: frozenset[str]) -> str:
        match formula:
            case Expr() | Saved():
                text = self._py(formula) if isinstance(formula, Expr) else formula.result
                return f"_pick({text})" if text in picked else text
            case Upstream(result, may_be_absent):
                place = [r.name for r in self.op.results].index(result)
                both = (f"_grad_{result}", f"_ctx.result_types[{place}]")
                both_picked = (f"_pick({text})" if result in picked else text for text in both)
                return (
                    both[0] if may_be_absent else f"_gradients.or_zeros({', '.join(both_picked)})"
                )
            case Wanted(argument):
                return f"_gradients.has_any(_wanted_{argument})"
            case TypeOf(argument):
                return f"_pick(_type_{argument})" if argument in picked else f"_type_{argument}"
            case Constant(text):
                return text
            case Item(of, index):
                return f"{self._formula(of, picked)}[{index}]"
            case OpCall() | Apply():
                return (not picked and self._shared.get(formula)) or self._call(formula, picked)
        return f"[{', '.join(self._formula(item, picked) for item in formula)}]"
