"""Ranges, and the reductions over them and along rows."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import replace

from ..ir import access, groups
from ..ir import arithmetic as ar
from ..ir import primitives as p
from ..ir.access import View
from ..ir.analysis import checks_of, root_name, segment_of
from ..ir.common_steps import check_each
from ..ir.expr import INTEGERS, NUMBERS, SCALARS, Expr, Kind, node, substitute, walk
from ..ir.sinks import Distinct
from ..ir.step import Step
from ..ir.tensor import Role, Tensor
from .reader import Reader
from .scope import Draft


def between(reader: Reader, text: str, start: ast.expr, stop: ast.expr) -> Expr:
    return node(p.RANGE, Kind.RANGE, reader.integer(start, text), reader.integer(stop, text))


def starts_view(lengths: View, starts: Tensor) -> View:
    """The starts are there wherever their lengths are."""
    optional = lengths.tensor.optional
    ref = access.unwrapped(starts.ref, lengths.tensor.ref) if optional else starts.ref
    return View(ref, starts)


def segment(reader: Reader, _: str, table: ast.expr, number: ast.expr) -> Expr:
    op, (view, known) = reader.op, reader.table(table)
    if not (known.starts or known.ascending):
        hint = "give it 'holds: offsets within N' or 'holds: lengths within N'"
        if view.tensor.role is not Role.ARGUMENT:
            hint = f"only arguments do; loop over 'i in N, {view.tensor.name}[b] at a time' instead"
        raise reader.source.mistake(table, f"'{view.tensor.name}' gives no segments", hint)
    starts = starts_view(view, known.starts) if known.starts else view
    index, size = reader.read(number, *INTEGERS), starts.shape[0]
    count = ar.extreme(p.MAX, p.sub(size, 1), p.ZERO, "")
    words = (*access.label(op, index, reader.text(number)), " is ", index, ", but ", *view.label)
    first = ar.as_index(index, size, *words, " has ", count, " segments")
    following = ar.as_index(p.add(first, 1), size, *words, " has ", count, " segments")
    return access.segment(op, starts, first, following)


def distinct(reader: Reader, text: str, vector: ast.expr) -> Expr:
    op, (view, known) = reader.op, reader.table(vector)
    keys, step = view.tensor, op.step
    if view.index is not None or keys.element_kind is not Kind.INT or len(keys.shape) > 1:
        hint = "declare it 'flat: true', or copy its integers to a temporary"
        raise reader.source.mistake(vector, "expected a whole vector of integers", hint)
    when = p.both(step.when, keys.present)
    made = (s.sink for s in op.program if isinstance(s, Step) and s.when is when)
    if found := next((s for s in made if isinstance(s, Distinct) and s.keys is keys), None):
        return groups.all_groups(op, found)
    grouping = groups.grouping(op, f"{step.title}: {text}", step.location, keys, known.bound, when)
    assert isinstance(grouping.sink, Distinct)
    if known.bound is not None:
        each = p.index("entry_", keys.numel)
        check = checks_of(access.element(op, keys, each))
        checking = check_each(f"{grouping.title}: its checks", step.location, (each,), when, check)
        op.program.append(replace(checking, proves=(grouping.sink.values.name,)))
    op.program.append(grouping)
    return groups.all_groups(op, grouping.sink)


def occurrences(reader: Reader, _: str, what: ast.expr) -> Expr:
    op, value = reader.op, reader.read(what, *INTEGERS).stripped
    for found in groups.groupings(op.program) if value.op is p.LOAD else ():
        if root_name(value) == found.values.name:
            return groups.members(op, found, value.args[1])
    hint = "it needs the variable of a loop like 'r in distinct(ids)'"
    raise reader.source.mistake(what, f"'{reader.text(what)}' is no distinct value", hint)


def item(op: Draft, span: Expr, var: Expr) -> Expr:
    """What the name of a loop over the range stands for, given the loop's own variable."""
    return var if span.value is None else groups.entry(op, op.tensors[span.value], var)


def length(span: Expr, text: str) -> Expr:
    if segment_of(span):
        return access.length_of(span)
    return ar.extreme(p.MAX, ar.exact(p.SUB, span.stop, span.start, text), p.ZERO, text)


def as_range(value: Expr, text: str) -> Expr:
    """A size `K` stands for `range(0, K)`."""
    if value.kind is Kind.RANGE:
        return value.stripped
    return node(p.RANGE, Kind.RANGE, p.ZERO, ar.convert(value, Kind.INT, text))


def variables_of(op: Draft, span: Expr) -> list[Expr]:
    """Loops over one range share a variable wherever they can, so that equal terms are one node."""
    return op.ranges.setdefault((span.start.plain, span.stop.plain), [])


def _captures(term: Expr, var: Expr, other: Expr) -> bool:
    """Whether `other` already means something where `var` stands in the term."""
    loops = (e for e in walk(term) if e.op is p.REDUCE and var.name in e.names)
    return other.name in term.names or any(e.args[1].name == other.name for e in loops)


def reduction(
    reader: Reader,
    reducer: p.Reducer,
    tree: ast.GeneratorExp,
    text: str,
    read_term: Callable[[Reader], Expr] | None = None,
) -> Expr:
    """With `read_term`, that gives each term in place of the generator's own."""

    def own_term(inner: Reader) -> Expr:
        term = ar.counted(inner.read(tree.elt, *SCALARS))
        return ar.convert(term, Kind.INT, text) if term.kind is Kind.UINT else term

    if not reader.scope.has_rows:
        hint = "'segment_reduce' has sums of its own"
        raise reader.source.mistake(tree, "only 'map' can reduce a generator", hint)
    result = _nested(reader, reducer, read_term or own_term, tree.generators, text)
    return _guarded(reducer, result, text)


def mean(reader: Reader, text: str, tree: ast.expr) -> Expr:
    """With no terms the sum is 0, and is divided by 1."""
    if isinstance(tree, ast.GeneratorExp):
        total = reduction(
            reader, p.SUM, tree, text, lambda r: ar.as_float(r.read(tree.elt, *SCALARS))
        )
        count = _count(reader, tree, text)
    else:
        total = along_row(reader, p.SUM, tree)
        count = total.args[1].stop
    return p.over(*ar.unify(total, ar.extreme(p.MAX, count, p.ONE, text), text))


def _count(reader: Reader, tree: ast.GeneratorExp, text: str) -> Expr:
    """Of a generator's terms. Floats need no guard, which could not depend on an inexact `if`."""
    loop, *inner = tree.generators
    if inner or loop.ifs:
        return reduction(reader, p.SUM, tree, text, lambda _: p.const(1.0))
    return length(_span(reader, loop), text)


def _span(reader: Reader, loop: ast.comprehension) -> Expr:
    return as_range(reader.read(loop.iter, Kind.RANGE, *INTEGERS), reader.text(loop.iter))


def _guarded(reducer: p.Reducer, result: Expr, text: str) -> Expr:
    is_exact_sum = reducer is p.SUM and result.kind is Kind.INT
    return ar.within_64_bits(result, text) if is_exact_sum else result


def _nested(
    reader: Reader,
    reducer: p.Reducer,
    read_term: Callable[[Reader], Expr],
    loops: list[ast.comprehension],
    text: str,
) -> Expr:
    if not loops:
        return read_term(reader)
    loop, scope, op = loops[0], reader.scope, reader.op
    if not isinstance(loop.target, ast.Name) or loop.is_async:
        raise reader.unsupported(loop.target)
    name = op.fresh(reader.source.part(loop.target))
    if name in scope.macros:
        raise reader.source.mistake(loop.target, f"the name '{name}' is already in use")
    span = _span(reader, loop)
    known, taken = variables_of(op, span), {v.name for v in scope.open_variables}
    if all(candidate.name in taken for candidate in known):
        known.append(p.index(op.unused_variable(name, scope.loops), span.stop, span.start))
    var = next(candidate for candidate in known if candidate.name not in taken)
    inner = replace(
        scope,
        loops={**scope.loops, name: item(op, span, var)},
        params={key: value for key, value in scope.params.items() if key != name},
        open_variables=(*scope.open_variables, var),
    )
    tests = []
    for test in loop.ifs:
        tests.append(reader.under(inner).read(test, Kind.BOOL))
        inner = inner.assuming(tests[-1])
    term = _nested(reader.under(inner), reducer, read_term, loops[1:], text)
    if term.column and var.name in term.column.stop.reads:
        problem = f"the width of these rows changes with '{name}', so they cannot be combined"
        raise reader.source.mistake(loop.target, problem)
    if len(loops) > 1:
        term = _guarded(reducer, term, text)
    for condition in reversed(tests):
        term = ar.choose(condition, term, reducer.identity(term.kind))
    first = next(c for c in known if c is var or not _captures(term, var, c))
    return p.reduce(reducer, substitute(term, {var.name: first}), first)


def row(reader: Reader, tree: ast.expr) -> Expr:
    value = ar.counted(reader.read(tree, *NUMBERS, Kind.BOOL))
    if value.column is None:
        hint = "leave out the last index of a tensor, or write a generator"
        text = f"expected a row, but '{reader.text(tree)}' is {value.kind.value}"
        raise reader.source.mistake(tree, text, hint)
    return value


def along_row(reader: Reader, reducer: p.Reducer, tree: ast.expr) -> Expr:
    value = row(reader, tree)
    assert value.column is not None
    return p.reduce(reducer, value, value.column)
