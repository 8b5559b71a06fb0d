"""The verifier misses no guard or fact that an access needs.

Whether one is needed is found by experiment, with no help from the verifier. After a valid call,
each access is evaluated by itself, in a random iteration, and with random integers in the tensors
of which nothing is proven. Guards and facts stop nothing there, but note whether they hold. If the
access leaves its tensor and only one of them was false, nothing else keeps that access inside.
"""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from random import Random
from unittest import mock

import pytest
import torch

from jagforge.check import read_spec
from jagforge.ir import primitives as p
from jagforge.ir.analysis import arms, root_name, variables
from jagforge.ir.common_steps import ROOM_CHECK
from jagforge.ir.expr import Kind, rewriter, walk, walk_with_facts
from jagforge.ir.graph import Bind, Check, reads
from jagforge.ir.sinks import Clear, Distinct, MoveRuns, Scan
from jagforge.ir.traverse import exprs_in, mapped
from jagforge.ir.verifier import Invalid, verify
from jagforge.passes import lowered, stages
from jagforge.reference import Refusal, gradients, interpret, named_values
from jagforge.reference.values import evaluate
from jagforge.testing.calls import changed
from jagforge.testing.gradients import differentiable_calls
from jagforge.testing.samples import sample
from support import SPEC, WRITTEN, t

UNPROVEN = "has neither a guard nor a proof"
FACTS = (p.GUARD, p.CHECKED, p.ASSUME)
READS = (p.LOAD, p.LOAD_BITS, p.ITEM, p.ENTRY)
# The values that a tuned kernel takes as places, with no check of its own.
PLACES = ("at", "row", "bucket", "from", "length", "run_items_", "run_froms_", "run_lengths_")
TRIES = 12  # of each access, after each call


class NoVerdict(Exception):
    """The experiment has not come as far as the access."""


class Experiment:
    def __init__(self):
        self.random = Random(0)

    def start(self, names, *exprs):
        self.names, self.false, self.scrambled, self.values = dict(names), set(), {}, {}
        for var in variables(*exprs):
            span = range(self.value(var.start), self.value(var.stop))
            if not span:
                raise NoVerdict
            self.names[var.name] = self.random.choice([span[0], span[-1], self.random.choice(span)])

    def value(self, expr):
        if expr not in self.values:
            self.values[expr] = self.computed(expr)
        return self.values[expr]

    def computed(self, expr):
        op, args = expr.op, expr.args
        if op.binds or (op.variable and expr.name not in self.names):
            raise NoVerdict
        if op.variable or op is p.CONST:
            return self.names[expr.name] if op.variable else expr.value
        if op in FACTS and not self.value(args[1]):
            self.false.add(expr)
        if op.transparent:
            return self.value(args[0])
        if op.lazy:
            first = bool(self.value(args[0]))
            return next((self.value(arm) for arm, taken in arms(expr) if taken == first), first)
        operands = [*map(self.value, expr.operands)]
        if op in READS and not 0 <= operands[1] < extent(operands[0]):
            raise NoVerdict
        if op is not p.GIVEN and any(operand is None for operand in operands):
            raise NoVerdict
        value = (op.meaning(expr) if op.meaning else op.value)(*operands)
        if op is p.LOAD and expr.kind is Kind.INT and not p.holds_of(args[0]):
            drawn = max(self.random.choice([value, -1, 0, 1, 2, 5, 40]), expr.low)
            return self.scrambled.setdefault(tuple(operands), drawn)
        return value

    def escapes(self, names, base, place):
        self.start(names, base, place)
        size, operands = extent(self.value(base)), place.args if place.op is p.AT else ()
        later = zip(operands[2::2], operands[1::2], strict=True)
        inside = [0 <= self.value(index) < self.value(size) for index, size in later]
        return not (0 <= self.value(place) < size and all(inside))

    def misplaces(self, names, case):
        """Whether a false fact is one that states the bounds of a place that the case gives."""
        self.start(names, *exprs_in(case))
        if not all(map(self.value, case.when)):
            raise NoVerdict
        for expr in exprs_in(case):
            self.value(expr)
        places = [value for key, value in case.values.items() if key.startswith(PLACES)]
        return any(not self.false.isdisjoint(bounds_on(place)) for place in places)


def extent(base):
    if base is None:
        raise NoVerdict
    return len(base if isinstance(base, list) else base.elements)


def bounds_on(value):
    while value.op.transparent:
        if value.op in FACTS and value.args[1].op in (p.BELOW, p.GE, p.AND, p.OR):
            yield value
        value = value.args[0]


def has_facts(subject):
    return any(e.op in FACTS for e in walk_with_facts(*exprs_in(subject)))


def needed_in(step, states):
    """The guards and facts that an experiment shows to be needed."""
    experiment, found = Experiment(), {}
    everything = walk(*exprs_in(step), *(end for var in step.variables for end in var.args))
    accesses = [e.args for e in everything if e.op in READS]
    accesses += [(s.target.ref, s.place) for s in getattr(step.sink, "stores", ())]
    trials = [(experiment.escapes, access) for access in accesses]
    trials += [(experiment.misplaces, [c]) for f in step.functions.values() for c in f.cases]
    trials = [(trial, subject) for trial, subject in trials if has_facts(subject)]
    for names in (names for names in states if evaluate(step.when, names)):
        for trial, subject in trials * TRIES:
            with suppress(NoVerdict):
                if trial(names, *subject) and len(experiment.false) == 1:
                    found[experiment.false.pop()] = True
    return list(found)


def without(op, statement, fact):
    own = mapped(statement, rewriter(lambda e: e.args[0] if e is fact else e))
    return replace(op, program=tuple(own if s is statement else s for s in op.program))


def is_refused(op):
    try:
        verify(op)
    except Invalid as error:
        return UNPROVEN in str(error)
    return False


def calls_of(op):
    """Valid calls of the op, and of the ops that are derived from it."""
    calls = defaultdict(list, {op: [sample(op, seed, 4, busy=True)[0] for seed in range(4)]})
    derived = any(other.owner == op.name for other in SPEC.ops.values())
    for call in differentiable_calls(op, 0, 4) if derived else ():
        results = dict(zip((r.name for r in op.results), interpret(op, call), strict=True))
        upstream = changed(results, lambda x: x if x.is_floating_point() else None)
        with mock.patch.object(gradients, "interpret", wraps=interpret) as backward:
            gradients.gradients(SPEC, op, call, upstream)
        for callee, arguments in (made.args for made in backward.call_args_list):
            if callee.owner:
                calls[callee].append(arguments)
        if op.keeper:
            calls[SPEC.ops[op.keeper]].append(call)
    return calls


def graphs_of(op):
    """The front end's, and that after the last pass that makes guards or facts."""
    return {"front end": op, "after the passes": dict(stages(op))["carry_checks"]}


def test_no_guard_or_fact_that_an_access_needs_can_be_dropped():
    dropped, missed = Counter(), []
    for op, calls in (pair for owner in WRITTEN for pair in calls_of(owner).items()):
        for stage, graph in graphs_of(op).items():
            states = [named_values(graph, call)[0] for call in calls]
            for step in graph.steps:
                for fact in needed_in(step, states):
                    dropped[stage, fact.op] += 1
                    if not is_refused(without(graph, step, fact)):
                        missed.append((op.name, stage, step.title, fact.args[1]))
    assert not missed
    assert len(dropped) == 2 * len(FACTS)
    assert dropped.total() > 300  # or the experiments have stopped finding them


def guards_in(*parts):
    return [e for e in walk(*exprs_in(parts)) if e.op is p.GUARD]


def guards_of_sizes(op):
    """Those that alone keep a caller from shrinking a tensor that a step uses."""
    host = [s for s in op.program if isinstance(s, Check | Bind)]
    tests = [guard.args[1].plain for guard in guards_in(host)]
    tests += [bind.value.plain for bind in host if isinstance(bind, Bind)]
    uses = Counter(e for test in tests for e in walk(test))
    used = set().union(*map(reads, op.steps)) & {tensor.name for tensor in op.tensor_args}
    for check in host:
        for guard in guards_in(check):
            test = guard.args[1].plain
            size = test.args[0] if test.op is p.EQ else p.ZERO
            is_spread = bool(size.names & {"dimension_", "entry_"})  # under `...` or `sizes...`
            is_named = size.op is p.SIZE and not is_spread
            is_size = is_named or size.op in (p.NUMEL, p.COUNT)
            if is_size and uses[size] == 1 and root_name(size) in used:
                yield check, guard


def guards_of_contents(op):
    """Those of a `holds`, of a sum of lengths that must fit a tensor, and of a copy's tables."""
    packed = [s.sink.runs for s in op.steps if isinstance(s.sink, MoveRuns) and not s.sink.repeats]
    for step in op.steps:
        if isinstance(step.sink, Scan) or step.sink.defines in packed:
            guards = guards_in(step.functions["check_total"])
        elif isinstance(step.sink, Distinct):  # a tuned kernel, which makes what it proves
            continue
        elif step.proves or step.title.endswith((ROOM_CHECK, "its order")):
            guards = guards_in(step.functions["compute"])
        else:
            continue
        yield from ((step, g) for g in guards if g.args[0] is p.TRUE and "overflows" not in g.value)


@pytest.mark.parametrize("guards_of", [guards_of_sizes, guards_of_contents])
def test_no_guard_that_a_declaration_needs_can_be_dropped(guards_of):
    dropped, missed = 0, []
    for op in SPEC.ops.values():
        for statement, guard in guards_of(op):
            dropped += 1
            if not is_refused(without(op, statement, guard)):
                missed.append((op.name, guard.value))
    assert not missed
    assert dropped > 100


ACCESSES = """
format: 1
namespace: accesses
ops:
  op:
    args:
      table: {type: Tensor, dtype: int64, shape: [R]}
      ids: {type: Tensor, dtype: int64, shape: [N]}
      pick: {type: Tensor, dtype: int64, shape: [K]}
      grid: {type: Tensor, dtype: int64, shape: [R, N]}
      tables: {type: "Tensor[]", each: g in G, dtype: int64, shape: [K]}
      shifts: {type: "int[]", shape: [S]}
    returns: {out: {like: pick}}
    steps: [map: {for: i in K, %s}]
"""

# A step, and the words in the message of one of its guards.
GUARDED = [
    ("write: {out: 'table[ids[pick[i]]]'}", "but table has"),
    ("write: {out: 'table[ids[pick[i]]]'}", "but ids has"),
    ("write: {out: 'grid[ids[pick[i]], table[pick[i]]]'}", " rows"),
    ("write: {out: 'grid[ids[pick[i]], table[pick[i]]]'}", "entries in dimension 1"),
    ("write: {out: 'tables[ids[pick[i]]][i]'}", "but tables has"),
    ("write: {out: 'shifts[ids[pick[i]]]'}", "but shifts has"),
    ("add: {'out[ids[pick[i]]]': 1}", "but out has"),
]


def with_guard(op, words, change):
    def rule(e):
        is_meant = e.op is p.GUARD and e.kind is Kind.INT and words in e.value
        return change(e) if is_meant else e

    return replace(op, program=mapped(op.program, rewriter(rule)))


def stating(condition):
    return lambda guard: p.guard(guard.args[0], condition(*guard.args[1].args), "")


WEAKENED = {
    "none": lambda guard: guard.args[0],
    "only pinned": lambda guard: p.pinned(guard.args[0]),
    "only from above": stating(lambda index, size: p.test(p.LT, index, size)),
    "only from below": stating(lambda index, _: p.test(p.GE, index, p.ZERO)),
    "one too many": stating(lambda index, size: p.test(p.BELOW, index, p.add(size, 1))),
    "of another index": stating(lambda index, size: p.test(p.BELOW, p.add(index, 1), size)),
}


@pytest.mark.parametrize("how", WEAKENED)
@pytest.mark.parametrize(("step", "words"), GUARDED)
def test_each_bound_of_each_index_needs_its_own_proof(write, step, words, how):
    op = read_spec(write(ACCESSES % step)).ops["op"]
    apart = stating(lambda at, size: p.both(p.test(p.GT, size, at), p.test(p.LE, p.ZERO, at)))
    verify(with_guard(op, words, apart))
    assert is_refused(with_guard(op, words, WEAKENED[how]))


def test_a_flat_read_needs_its_upper_bound(write):
    op = read_spec(write(ACCESSES % "write: {out: 'grid[0, 0]'}")).ops["op"]
    grid = op.tensors["grid"]

    def reading_below(size):
        at = p.checked_below(op.steps[0].levels[0], size)
        rule = rewriter(lambda e: e.with_args((grid.ref, at)) if e.op is p.LOAD else e)
        return replace(op, program=mapped(op.program, rule))

    verify(reading_below(grid.numel))
    assert is_refused(reading_below(p.add(grid.numel, 1)))


def test_a_remainder_is_an_index_only_with_a_divisor(write):
    op = lowered(read_spec(write(ACCESSES % "write: {out: 'table[pick[i] % R]'}")).ops["op"])
    verify(op)
    assert is_refused(with_guard(op, "divides by zero", WEAKENED["none"]))


def test_the_host_needs_its_guards_too(write):
    text = ACCESSES.replace("steps:", "require: {'shifts[2] > 0': no}\n    steps:")
    op = read_spec(write(text % "write: {out: 1}")).ops["op"]
    verify(op)
    assert is_refused(with_guard(op, "but shifts has", WEAKENED["none"]))


@pytest.mark.parametrize("fact", [p.checked, p.assume])
def test_a_fact_must_state_something(write, fact):
    op = read_spec(write(ACCESSES % "write: {out: 'table[pick[i]]'}")).ops["op"]
    with pytest.raises(Invalid, match="has a fact that states nothing"):
        verify(with_guard(op, "but table has", lambda guard: fact(guard, p.TRUE)))


FAR_SEGMENTS = """
format: 1
namespace: far_segments
ops:
  op:
    args:
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: ascending}
      x: {type: Tensor, dtype: float32, shape: [M, D]}
    returns: {y: {like: x}}
    steps: [map: {for: [b in B, "i in segment(offsets, b)"], write: {"y[i]": "x[i] * 2"}}]
    backward: derived
"""


@pytest.mark.parametrize("name", ["op", "_backward__op"])
def test_zeros_stay_inside_although_empty_segments_lie_outside(write, name):
    op = lowered(read_spec(write(FAR_SEGMENTS)).ops[name])
    verify(op)
    (clear,) = (step for step in op.steps if isinstance(step.sink, Clear))
    unclamped = rewriter(lambda e: e.args[0] if e.op is p.MIN and "offsets" in e.names else e)
    program = tuple(mapped(s, unclamped) if s is clear else s for s in op.program)
    assert is_refused(replace(op, program=program))


# In each, a guard is needless only because of what an earlier step checks.
RELYING = """
format: 1
namespace: relying
ops:
  kept:
    args:
      table: {type: Tensor, dtype: float64, shape: [N + 1]}
      ends: &ends {type: Tensor, dtype: int64, shape: [B], holds: ascending within N}
    returns: {y: {like: table, shape: [B]}}
    steps:
      - map: {for: b in B, write: {t: "exp(table[ends[b]])"}}
      - map: {for: b in B, write: {y: "t[b] * t[B - 1 - b]"}}
    backward: derived
  compared:
    args: {x: {type: Tensor, dtype: int64, shape: [N]}, ends: *ends}
    returns: {y: {like: ends}}
    steps:
      - map: {for: b in B, write: {"y[b]": "x[b] if b < ends[b] else 0"}}
  required:
    args:
      table: {type: Tensor, dtype: float64, shape: [R, D]}
      ids: {type: Tensor, dtype: int64, shape: [N]}
    returns: {y: {like: table, shape: [N, D]}}
    steps:
      - map: {for: i in N, require: {"0 <= ids[i] < R": no such row}}
      - row_gather: {for: i in N, from: "table[ids[i]]", into: "y[i]"}
    backward: derived
  summed:
    args: {x: &x {type: Tensor, dtype: float64, shape: [N]}, ends: *ends}
    returns: {y: {like: x, shape: [B]}}
    steps:
      - segment_sum: {for: b in B, from: "ends[b]", length: 1, add: {y: x}}
  calling:
    args: {x: *x, ends: *ends}
    returns: {y: {like: x, shape: [B]}}
    steps:
      - call: {op: "summed(x, ends)", into: y}
  skipped:
    args: {x: {type: Tensor, dtype: int64, shape: [N]}, run: {type: bool}}
    returns: {y: {like: x}}
    steps:
      - map: {when: run, for: i in N, write: {t: "x[i] % 7"}}
      - map: {when: run, for: once in 1, require: {"sum(t[i] for i in N) > 0": all are zero}}
      - map: {for: i in N, write: {y: "x[i]"}}
"""


def test_a_called_op_keeps_its_guard_while_the_check_rides_with_it(write):
    op = lowered(read_spec(write(RELYING)).ops["calling"])
    assert "validate" in op.steps[-1].functions
    verify(op)


def test_a_check_that_rides_still_knows_its_condition(write):
    """Only `run` says that the temporary is not empty."""
    op = lowered(read_spec(write(RELYING)).ops["skipped"])
    op = with_guard(op, "but t has", WEAKENED["none"])
    verify(op)
    (case,) = op.steps[-1].functions["validate"].cases
    assert is_refused(without(op, op.steps[-1], case.checks[0]))


def test_a_derived_op_keeps_its_guard_while_the_check_rides_with_it(write):
    op = lowered(read_spec(write(RELYING)).ops["_keep__kept"])
    assert "validate" in op.steps[1].functions
    verify(op)


def test_no_check_rides_with_a_comparison_that_stands_for_a_guard(write):
    step = lowered(read_spec(write(RELYING)).ops["compared"]).steps[-1]
    assert not guards_in(step.functions["compute"])
    assert "validate" not in step.functions


def test_a_backward_op_checks_what_only_its_forward_has_required(write):
    op = lowered(read_spec(write(RELYING)).ops["_backward__required"])
    rows = torch.ones(2, 3, dtype=torch.float64)
    call = {"table": rows[None][:0], "ids": t(0, 2), "grad_y_": rows}
    with pytest.raises(Refusal, match=r"ids\[1\] is 2, but table has 2 rows"):
        interpret(op, call, audit=True)
