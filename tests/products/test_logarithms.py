"""A bucket by the logarithm of an integer comes from a table, and is always the formula's."""

import math
import subprocess

import pytest

from devtools import ROOT
from jagforge.check import read_spec
from jagforge.ir import primitives as p
from jagforge.ir.expr import Kind, node, walk
from jagforge.ir.sinks import Products
from jagforge.passes import lowered
from jagforge.products.logarithms import without_log
from jagforge.products.plan import plan_of
from jagforge.reference.values import Evaluators

LARGEST = 2**63 - 1


def bucket(op, c, least=1):
    n = p.index("n", p.const(LARGEST), p.const(least))
    log = node(p.LOG, Kind.FLOAT, p.convert(n, Kind.FLOAT))
    return node(p.TRUNCATE, Kind.INT, node(op, Kind.FLOAT, log, p.const(c)) if op else log)


def evaluator(expr):
    run = Evaluators()(expr)
    return lambda n: run({"n": n}, {})


def test_each_number_gets_the_bucket_of_the_formula(tmp_path):
    cases = [(p.QUOTIENT, 0.301), (p.QUOTIENT, math.log(2)), (p.MUL, 23.0), (None, 1.0)]
    lines, expected = [], []
    for op, c in cases:
        quick = without_log(formula := bucket(op, c))
        width = 1 / c if op is p.MUL else c
        edges = [int(math.exp(k * width)) for k in range(int(math.log(LARGEST) / width))]
        beside = [n + step for n in edges for step in (-n // 999, -1, 0, 1) if n + step > 0]
        numbers = [*range(1, 300), *beside, *(int(1.05**k) for k in range(890)), LARGEST - 1]
        expected += map(evaluator(formula), numbers)
        assert [*map(evaluator(quick), numbers)] == expected[-len(numbers) :]
        listed, call = ", ".join(f"{n}L" for n in numbers), quick.op.cpp(quick).text.format("n")
        lines.append(f'for (long n : {{{listed}}}) printf("%ld\\n", {call});')
    includes = ("<cstdio>", "<initializer_list>", '"include/log_buckets.h"')
    source = "".join(f"#include {name}\n" for name in includes) + f"int main() {{{''.join(lines)}}}"
    command = ["c++", "-std=c++17", f"-I{ROOT / 'templates'}", "-xc++", "-", "-o", tmp_path / "run"]
    subprocess.run(command, input=source, text=True, check=True)
    assert [*map(int, subprocess.check_output(tmp_path / "run").split())] == expected


@pytest.mark.parametrize(
    ("c", "least"), [(0.301, 0), (-0.301, 1), (0.0, 1), (1e-9, 1), (math.nan, 1)]
)
def test_other_formulas_stay_as_they_are(c, least):
    assert without_log(formula := bucket(p.QUOTIENT, c, least)) is formula


@pytest.mark.parametrize("name", ["biased_attention", "_backward__biased_attention"])
def test_a_bias_by_time_takes_the_quick_way(name):
    op = lowered(read_spec(ROOT / "benchmarks/biased_attention.yaml").ops[name])
    plans = [plan_of(step.sink) for step in op.steps if isinstance(step.sink, Products)]
    exprs = [expr for plan in plans for own in plan.nodes for expr in own.exprs]
    names = {expr.op.name for expr in walk(*exprs)}
    assert "log_bucket" in names and "log" not in names
