"""The kernels for rows: their widths and dtypes, and the CPU's functions and threads."""

import math
from itertools import pairwise, product
from pathlib import Path

import pytest
import torch

import jagforge
from devtools import ROOT
from jagforge.backend import render
from jagforge.check import read_spec
from jagforge.ir import primitives as p
from jagforge.ir.analysis import can_speculate, implies
from jagforge.ir.expr import walk
from jagforge.ir.sinks import Stores
from jagforge.passes import lowered
from support import ON_CUDA, OnDevice, assert_ran, run_python

on_the_cpu = pytest.mark.skipif(ON_CUDA, reason="this is the CPU's own")

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
SPECIAL = [0.0, 1.0, 0.5, 2.0, 3.0, 2.0**24 + 2, 1e-45, 3e38, math.inf, math.nan]
BOUNDS = {"exp": 1, "log": 1, "tanh": 1.5, "sigmoid": 1.5, "erf": 1}  # in the order of the results
BOUNDS |= dict.fromkeys(("log1p", "expm1", "sin", "cos", "softplus"), 1.5) | {"silu": 2}


@pytest.fixture(scope="module")
def rows():
    return OnDevice(jagforge.load(Path(__file__).with_name("row_kernels.yaml")))


def floats_of_every_size():
    spread = torch.arange(-(1 << 31), 1 << 31, 16411).int().view(torch.float32)
    special = torch.tensor(SPECIAL)
    right_angles = (torch.arange(0, 3_000_000, 101).double() * math.pi / 2).float()
    return torch.cat([spread, torch.linspace(-90, 90, 100_000), right_angles, special, -special])


def assert_within(actual, exact, bound, tiny=2e-38):
    """`bound` is relative, in units of 2 ** -23. Results below `tiny` may be off by that much."""
    rounded = exact.float()
    assert torch.equal(actual.isnan(), rounded.isnan())
    assert torch.equal(actual[rounded.isinf()], rounded[rounded.isinf()])
    allowed = bound * 2.0**-23 * exact.abs() + tiny * (exact.abs() < tiny)
    assert ((actual - exact).abs() <= allowed)[rounded.isfinite()].all()


@on_the_cpu
@pytest.mark.kernels
@pytest.mark.parametrize(("at", "name"), list(enumerate(BOUNDS)))
def test_each_function_keeps_its_error_bound(rows, at, name):
    x = floats_of_every_size()[None]
    exact = (getattr(torch, name, None) or getattr(torch.nn.functional, name))(x.double())
    tiny = 2e-36 if name == "silu" else 2e-38
    assert_within(rows.functions(x, x)[at], exact, BOUNDS[name], tiny)


@on_the_cpu
@pytest.mark.kernels
def test_gelu_keeps_its_error_bound_where_one_plus_erf_would_cancel(rows):
    x = floats_of_every_size()[None]
    wide = x.double()
    exact = wide * torch.erfc(-wide / math.sqrt(2)) / 2
    assert_within(rows.functions(x, x)[-2], exact, 4 + 2 * wide.clamp(-20, 0) ** 2, 2e-36)


@on_the_cpu
@pytest.mark.kernels
def test_a_power_keeps_its_error_bound_and_the_special_cases_of_c(rows):
    special = torch.tensor(SPECIAL + [-value for value in SPECIAL])
    drawn = torch.stack([torch.randn(100_000).mul(4).exp(), torch.randn(100_000) * 3], 1)
    x, y = torch.cat([torch.cartesian_prod(special, special), drawn]).T[:, None]
    exact = x.double() ** y.double()
    actual = rows.functions(x, y)[-1]
    assert_within(actual, exact, 1.5 * (1 + exact.abs().log().abs().nan_to_num(posinf=0)))
    assert torch.equal(actual.signbit() & ~exact.isnan(), exact.signbit() & ~exact.isnan())


def inputs(lengths, width, dtype, index=torch.int64):
    offsets = torch.tensor([0, *lengths]).cumsum(0).to(index)
    count = int(offsets[-1])

    def draw(*shape):
        return (torch.randn(*shape, width) / max(width, 1) ** 0.25).to(dtype)

    ids = torch.randint(-1, 40, (count,), dtype=index)
    return {
        "masked_attention": (draw(len(lengths)), draw(40), ids, offsets),
        "spread": (draw(count), draw(), offsets),
        "pairs": (draw(count), offsets),
    }


def bags(values, offsets):
    return [values[start:stop] for start, stop in pairwise(offsets.tolist())]


def masked_attention(query, table, ids, offsets):
    chosen = [table[bag[bag >= 0].long()] for bag in bags(ids, offsets)]
    return (
        torch.stack([(bag @ q).softmax(0) @ bag for q, bag in zip(query, chosen, strict=True)]),
    )


def spread(values, gain, offsets):
    least = values.new_full((1, values.shape[1]), -math.inf)
    found = bags(values, offsets)
    scaled = [
        torch.where(bag > 0, gain * bag / (1 + bag.abs().sum(0)), -torch.arange(len(bag))[:, None])
        for bag in found
    ]
    tops = torch.stack([torch.cat([least, bag]).amax(0) for bag in found])
    return tops, torch.cat(scaled), torch.stack([(bag > 0).any(1).sum() for bag in found])


def pairs(x, offsets):
    mixed = [(bag @ bag.T).sigmoid().tril().triu(-8) @ bag for bag in bags(x, offsets)]
    return (torch.stack([bag.tanh().sum(0) for bag in mixed]),)


def results(rows, name, args):
    found = getattr(rows, name)(*args)
    return found if isinstance(found, tuple) else (found,)


def assert_plain_result(rows, name, args):
    exact = globals()[name](*(arg.double() if arg.is_floating_point() else arg for arg in args))
    noise = 1e-11 if args[0].dtype is torch.float64 else 1e-4
    # Tensor cores take each of its weights in 16 bits.
    has_narrow_factors = name == "pairs" and ON_CUDA and args[0].element_size() == 2
    least = 4 * torch.finfo(args[0].dtype).eps if has_narrow_factors else noise
    for actual, expected in zip(results(rows, name, args), exact, strict=True):
        rounding = torch.finfo(actual.dtype).eps if actual.is_floating_point() else 0
        torch.testing.assert_close(
            actual.double(), expected.double(), rtol=rounding + noise, atol=least
        )


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [0, 1, 4, 7, 50, 64, 87, 512])
def test_widths_and_dtypes(rows, width, dtype):
    index = torch.int32 if width % 2 else torch.int64
    for name, args in inputs([3, 0, 1, 17, 257, 0], width, dtype, index).items():
        assert_plain_result(rows, name, args)


@pytest.mark.kernels
def test_rows_of_two_dtypes(rows):
    for first, second in product(DTYPES[:3], DTYPES):
        values, gain, offsets = inputs([3, 0, 20], 21, first)["spread"]
        assert_plain_result(rows, "spread", (values, gain.to(second), offsets))


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rows_of_the_items_of_a_list(rows, dtype):
    tables = [torch.randint(-9, 9, (count, 37)).to(dtype) for count in (3, 0, 11)]
    expected = torch.stack([table.float().sum(0) for table in tables])
    assert torch.equal(rows.items(tables, torch.empty(37)), expected)


def test_no_load_of_a_temporary_that_may_be_absent_can_be_hoisted():
    op = lowered(read_spec(ROOT / "tests/derive/derived.yaml").ops["_backward__lists"])
    loads = [
        load
        for step in op.steps
        if isinstance(step.sink, Stores)
        for load in walk(*(e for store in step.sink.stores for e in (store.place, store.value)))
        if load.op is p.LOAD and (tensor := op.tensors.get(load.args[0].stripped.name))
        if tensor.when is not p.TRUE and not implies(step.when, tensor.when)
    ]
    assert loads and not any(map(can_speculate, loads))


@pytest.mark.kernels
@pytest.mark.parametrize("place", [0, 100, 299])
def test_a_maximum_keeps_a_nan(rows, place):
    values, gain, offsets = inputs([300], 19, torch.float32)["spread"]
    values[place, ::2] = math.nan
    assert torch.equal(rows.spread(values, gain, offsets)[0].isnan(), values[place, None].isnan())


@pytest.mark.kernels
def test_nothing_that_is_hoisted_reads_a_masked_id(rows):
    query, _, ids, offsets = inputs([5, 0, 300], 8, torch.float32)["masked_attention"]
    pooled = rows.masked_attention(
        query, torch.empty(0, 8), torch.full_like(ids, -(1 << 40)), offsets
    )
    assert torch.equal(pooled, torch.zeros(3, 8))


@on_the_cpu
@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_giant_bag_has_the_same_bits_for_any_number_of_threads(rows, threads, dtype):
    for name, args in inputs([2, 20_000, 0, 700, 5], 20, dtype).items():
        threads(1)
        expected = results(rows, name, args)
        for count in (2, 3, 4):
            threads(count)
            assert all(map(torch.equal, results(rows, name, args), expected))
        if name != "pairs":  # whose plain form is quadratic
            assert_plain_result(rows, name, args)


def test_the_check_of_a_masked_reduction_takes_each_id_once():
    op = lowered(read_spec(Path(__file__).with_name("row_kernels.yaml")).ops["masked_attention"])
    checks = [e for step in op.steps for f in step.functions.values() for e in f.exprs]
    assert any(e.can_fail for e in checks) and not any(e.has_loop for e in checks)


GUARDED = """\
format: 1
namespace: guarded
ops:
  f:
    args:
      x: {type: Tensor, dtype: float32, shape: [N, D]}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
      which: {type: int}
    returns: {out: {like: x, shape: [B]}}
    steps:
      - map:
          for: b in B
          let:
            bag: segment(offsets, b)
            term(i): max(exp(x[i, 0]), x[i, 1]) ** x[i, 2] if which > 0 else tanh(x[i, 0])
          write:
            out: max(term(i) for i in bag) if b % 2 == 0 else min(term(i) for i in bag)
    backward: derived
"""


def test_the_guard_of_an_early_value_needs_no_early_values_with_guards_of_their_own(write):
    assert max(map(len, render(read_spec(write(GUARDED))).values())) < 100_000


@on_the_cpu
@pytest.mark.slow
@pytest.mark.parametrize("size", [16, 64])
def test_portable_vectors_of_other_sizes(size):
    """Those of aarch64 and of AVX-512, on any processor."""
    flags = f"-DJF_VECTOR_BYTES={size}"
    assert_ran(run_python("-m", "pytest", "-qx", __file__, JAGFORGE_CXXFLAGS=flags))
