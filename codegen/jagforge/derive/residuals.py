"""What the forward keeps for the backward: results, vectors, and the sums of its segments.

The backward of a softmax needs each segment's maximum and sum. They are small, and cost a pass over
the data to compute again, so the forward stores them and returns them as further results.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..ir import primitives as p
from ..ir.analysis import can_speculate, chained, for_any, needed
from ..ir.builder import Builder
from ..ir.expr import Expr, walk
from ..ir.graph import Op, Result, Statement
from ..ir.loops import loop_variables
from ..ir.precision import Precision
from ..ir.sinks import Nests, Record, Store, Stores, stores_of
from ..ir.step import Step
from ..ir.tensor import Role, Tensor
from ..ir.traverse import mapped, replacing
from ..passes.precompute import (
    compared_extremes,
    is_float_reduction,
    precomputed,
    takes_linear_memory,
)
from ..products.terms import products_in
from .backward import standalone


class Residuals:
    """`forward` is the op's program, which now also stores the sums that `adjoint` loads."""

    def __init__(self, op: Op, builder: Builder, adjoints: Sequence[tuple[Step, list[Statement]]]):
        self.op, self.builder = op, builder
        self.forward = list(op.program)
        self.adjoint: list[Statement] = []
        self.kept: list[Tensor] = []  # which the backward op gets, as its last arguments
        self._sums: set[str] = set()
        self._gradients = builder.tensors.keys() - op.tensors.keys()
        for step, own in adjoints:
            self.adjoint += (
                self._with_kept_sums(step, own) if isinstance(step.sink, Stores) else own
            )
        keeping = replace(op, program=tuple(self.forward), tensors=builder.tensors)
        self._precision = Precision(keeping)

    def _with_kept_sums(self, step: Step, adjoint: list[Statement]) -> list[Statement]:
        """Has the step store the reductions that its adjoint repeats. Returns the adjoint, with
        loads in their place."""
        assert isinstance(step.sink, Stores)
        stores, sums = step.sink.stores, list[Store]()
        while True:
            values = [store.value for statement in adjoint for store in stores_of(statement)]
            # A sum cannot be read in the step that stores it, so the outer loops go first.
            candidates = sorted(self._candidates(values, stores), key=lambda c: -c[0].depth)
            for value, when in candidates:
                levels = _in_order_of(stores, loop_variables(value))
                if kept := precomputed(self.builder, value, levels, p.both(step.when, when)):
                    sums.append(kept.store)
                    self._sums.add(kept.store.target.name)
                    adjoint = list(mapped(tuple(adjoint), replacing(value, kept.load)))
                    break
            else:
                break
        place = next(n for n, statement in enumerate(self.forward) if statement is step)
        self.forward[place] = replace(step, sink=Stores((*step.sink.items, *sums)))
        return adjoint

    def _candidates(self, values: list[Expr], stores: list[Store]) -> Iterator[tuple[Expr, Expr]]:
        """The reductions that read only forward values, each with when the forward can run it."""
        fixed, later = compared_extremes(*values), self._gradients | self._sums
        pending = list(values)
        for expr in pending:
            if is_float_reduction(expr) and expr not in fixed and expr.names.isdisjoint(later):
                own = set(loop_variables(expr))
                for store in (store for store in stores if own <= set(store.levels)):
                    always = own == set(store.levels) and _can_run(store.value, expr)
                    if always or not expr.anchored:
                        yield expr, store.when if expr.anchored else p.TRUE
                if self._is_a_product_by_row(expr, stores):
                    yield expr, p.TRUE
            pending += (e for e in expr.operands if e.has_loop and e not in pending)

    def _is_a_product_by_row(self, total: Expr, stores: list[Store]) -> bool:
        """Whether it reduces products to a number for each row, as inside a loss for each bag."""
        parts = (total, *(end for var in loop_variables(total) for end in var.args))
        if total.column or not (all(map(can_speculate, parts)) and any(products_in(total.args[0]))):
            return False
        is_in_forward = any(total in walk(store.value) for store in stores)
        return is_in_forward and takes_linear_memory(self.builder, total)

    def can_keep(self, tensor: Tensor) -> bool:
        """Whether the backward op should get the tensor, rather than compute it again.

        One with facts would have to be checked again, which costs as much as making it. Integers
        that only some calls compute are not worth a further result in every call.
        """
        if tensor.role is Role.TEMPORARY and tensor.shape[0].op is p.IF and not tensor.is_floating:
            return False
        if tensor.dtype_source.wide and self._precision.widened(tensor) is not p.FALSE:
            return False  # its dtype would follow that of several arguments
        sinks = (step.sink for step in self.op.steps if isinstance(step.sink, Nests))
        stores = (s for sink in sinks for s in sink.stores if s.target.name == tensor.name)
        is_costly = any(isinstance(s, Record) or any(products_in(s.value)) for s in stores)
        small = len(tensor.shape) == 1 or tensor.name in self._sums
        return (
            small or is_costly or tensor.role is Role.RESULT
        ) and tensor.name not in self.builder.contents

    def passed_on(self, tensor: Tensor, role: Role) -> Tensor:
        """The type of a kept tensor, as a result of the forward or an argument of the backward."""
        own = replace(standalone(tensor), role=role)
        if tensor.role is not Role.TEMPORARY or (own.like and not own.wide):
            return own
        deciding = self._precision.deciding(tensor)
        return replace(own, origins=tuple(t.ref.name for t in deciding))

    def keeper(self) -> Op | None:
        """The forward op that also returns the residuals. None if its results have them all."""
        extra = (tensor for tensor in self.kept if tensor.role is not Role.RESULT)
        own = {tensor.name: self.passed_on(tensor, Role.RESULT) for tensor in extra}
        if not own:
            return None
        program = mapped(tuple(self.forward), lambda e: e, lambda t: own.get(t.name, t))
        sums = {name: self.builder.tensors[name] for name in sorted(self._sums)}
        return replace(
            self.op,
            name=f"_keep__{self.op.name}",
            owner=self.op.name,
            doc=f"{self.op.name}, with what its backward needs.",
            results=(*self.op.results, *map(Result, own.values())),
            program=program,
            tensors={**self.op.tensors, **sums, **own},
            to_derive=(),
            examples=(),
            replaces=None,
            reference=None,
            returns_list=False,
        )


def _in_order_of(stores: Sequence[Store], loops: Sequence[Expr]) -> Sequence[Expr]:
    """Only in the same nest as a store does a sum share its work with it."""
    nests = ([var for var in store.levels if var in loops] for store in stores)
    return next((nest for nest in nests if len(nest) == len(loops)), loops)


def _can_run(value: Expr, reduction: Expr) -> bool:
    """Whether the value evaluates the reduction, unless that has no terms. A softmax's maximum is
    needed only if some key passes the mask, but the mask is evaluated in any case."""
    term, var = reduction.args
    is_masked = term.op is p.IF and term.args[2].op is p.CONST
    has_terms = for_any(var, p.choice(term.args[0], p.TRUE, p.FALSE) if is_masked else p.TRUE)
    return all(test in (p.TRUE, has_terms) for test in chained(needed(value, reduction), p.OR))
