"""The CPU's tiled kernels against plain PyTorch, at sizes that cross the edges of their tiles."""

import math
from dataclasses import replace
from functools import cache
from pathlib import Path

import forms
import pytest
import torch
from tile_calls import assert_near, converted, masked, masked_call, shipped_calls

from benchmarks import plain_products
from devtools import ROOT
from jagforge.check import read_spec
from jagforge.extension import cached_package, import_package
from jagforge.timing import train_step
from ops import products as plain
from support import assert_ran, run_python, t

HERE = Path(__file__).parent
FILES = {plain_products: ROOT / "benchmarks/plain_products.yaml", forms: HERE / "forms.yaml"}
WRITTEN = [
    (module, name)
    for module, path in FILES.items()
    for name, op in read_spec(path).ops.items()
    if not op.owner
]


@cache
def package(path):
    spec = replace(read_spec(path), namespace=f"tiled_{path.stem}")
    return import_package(cached_package(spec, any_processor=False))


def assert_trains_like(op, reference, arguments, threads, error=1e-5):
    threads(1)
    found = train_step(op, arguments)()
    assert_near(found, train_step(reference, converted(arguments, torch.float64))(), error)
    threads(3)
    assert all(map(torch.equal, train_step(op, arguments)(), found))


@pytest.mark.parametrize(("module", "name"), WRITTEN, ids=[name for _, name in WRITTEN])
def test_a_product_that_is_written_the_plain_way(module, name, threads):
    op, reference = getattr(package(FILES[module]), name), getattr(module, name)
    for lengths, width in (((5, 0, 1, 3), 3), ((200, 0, 65, 7, 1), 40), ((70, 130), 72)):
        arguments = module.arguments(reference, t(*lengths), width)
        assert_trains_like(op, reference, arguments, threads, 3e-5)
    assert_trains_like(op, reference, converted(arguments, torch.float64), threads, 1e-12)


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2), (torch.float16, 2e-3)]
)
@pytest.mark.parametrize(
    ("lengths", "width"), [((193, 0, 64, 6, 1, 65), 64), ((450,), 40), ((97, 130), 130)]
)
def test_the_shipped_ops(ops, threads, lengths, width, dtype, error):
    for name, arguments in shipped_calls(lengths, width):
        own = converted(arguments, dtype)
        assert_trains_like(getattr(ops, name), getattr(plain, name), own, threads, error)


@pytest.mark.parametrize("kind", range(6))
@pytest.mark.parametrize("n", [1, 50, 200])
def test_a_mask_leaves_out_just_its_pairs(threads, kind, n):
    """With whole numbers all sums are exact, so one wrong pair would show."""
    arguments = masked_call(700, kind, n)
    assert_trains_like(package(HERE / "masks.yaml").masked, masked, arguments, threads, 0)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("which", range(4), ids=["q", "k", "v", "upstream"])
@pytest.mark.parametrize("name", ["jagged_attention", "hstu_attention"])
def test_a_term_that_is_left_out_spreads_no_nan(ops, name, which, poison):
    """Row 100 meets the rows within 10 of it, and through their softmax those within 20."""
    options = (None, True, 10) if name == "jagged_attention" else (7, 0.2, None, 10)

    def trained(q, k, v, upstream):
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        out = getattr(ops, name)(*leaves, t(0, 300), *options)
        return torch.stack([out, *torch.autograd.grad(out, leaves, upstream)])

    tensors, far = torch.randn(4, 300, 2, 24), (torch.arange(300) - 100).abs() > 20
    clean = trained(*tensors)
    tensors[which, 100, :, 3] = poison
    found = trained(*tensors)
    assert not found.isfinite().all()
    torch.testing.assert_close(found[:, far], clean[:, far], rtol=1e-5, atol=1e-5)


def test_a_window_in_a_giant_bag_skips_the_other_pairs(ops):
    """All pairs would take hours."""
    rows, weight = 2_000_000, 1 / (1 + math.exp(-1))
    ones = torch.ones(rows, 1, 1, requires_grad=True)
    out = ops.hstu_attention(ones.detach(), ones.detach(), ones, t(0, rows), 1, 1.0, None, 3)
    counts = torch.arange(1, rows + 1).clamp(max=4)
    torch.testing.assert_close(out.flatten(), counts * weight)
    out.sum().backward()
    torch.testing.assert_close(ones.grad.flatten(), counts.flip(0) * weight)


def test_long_sums_keep_their_digits(ops):
    rows = 1_000_000
    tenths, ones = torch.full((rows, 2), 0.1), torch.ones(rows, 2)
    total = torch.full((1, 2, 2), rows / 10)
    torch.testing.assert_close(ops.jagged_jagged_bmm(tenths, ones, t(0, rows), rows), total)
    matrices = torch.ones(1, 2, 2, requires_grad=True)
    ops.jagged_bmm(tenths, t(0, rows), matrices).backward(ones)
    torch.testing.assert_close(matrices.grad, total, rtol=1e-5, atol=0)
    wide = ops.jagged_bmm(tenths.T.contiguous(), t(0, 2), ones[None])
    torch.testing.assert_close(wide, total[0], rtol=1e-5, atol=0)


def test_a_softmax_over_more_keys_than_a_tile_keeps(ops, threads):
    q, (k, v) = torch.randn(8, 2, 4), torch.randn(2, 9000, 2, 4)
    arguments = (q, k, v, t(0, 8), t(0, 9000), False, None, torch.randn(2, 50))
    assert_trains_like(ops.jagged_attention, plain.jagged_attention, arguments, threads)


def test_a_sum_of_negative_zeros_is_zero(ops):
    out = ops.jagged_bmm(-torch.ones(7, 3), t(0, 7), torch.zeros(1, 3, 5))
    assert not out.any() and not out.signbit().any()


def test_second_derivatives():
    def curvature(op):
        w = arguments[1].clone().requires_grad_()
        x = arguments[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(op(x, w, *arguments[2:]).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, w))

    arguments = converted(forms.arguments(forms.experts, t(200, 0, 7), 9), torch.float64)
    assert_near(curvature(package(FILES[forms]).experts), curvature(forms.experts), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("size", [16, 64])
def test_portable_vectors_of_other_sizes(size):
    """Those of aarch64 and of AVX-512, on any processor."""
    flags = f"-DJF_VECTOR_BYTES={size}"
    assert_ran(run_python("-m", "pytest", "-qx", __file__, JAGFORGE_CXXFLAGS=flags))
