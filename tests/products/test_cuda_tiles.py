"""CUDA's tiles against plain PyTorch, and what they ask of the tensor cores."""

import math
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import forms
import pytest
import torch
import variants
from tile_calls import assert_near, converted, masked, masked_call, shipped_calls

from benchmarks import plain_products
from devtools import ROOT
from jagforge import emulator
from jagforge.check import read_spec
from jagforge.extension import load_spec
from jagforge.selection import only
from jagforge.timing import train_step
from ops import products as plain
from support import EMULATED, OnDevice, t

pytestmark = pytest.mark.cuda

HERE = Path(__file__).parent
ERRORS = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5, torch.float64: 1e-12}


@cache
def package(path, *names):
    return OnDevice(load_spec(only(read_spec(path), names)))


def assert_trains_like(op, reference, arguments, dtype, error=None):
    own = converted(arguments, dtype)
    found = train_step(op, own)()
    expected = train_step(reference, converted(own, torch.float64))()
    assert_near(found, expected, ERRORS[dtype] if error is None else error)
    return found


def assert_repeats(op, arguments, dtype, found):
    """In another order of the threads, on a device of another size."""
    with emulator.settings(seed=1, small_device=True) if EMULATED else nullcontext():
        assert all(map(torch.equal, train_step(op, converted(arguments, dtype))(), found))


@pytest.mark.parametrize(
    ("lengths", "width", "dtype"),
    [
        ((130, 0, 64, 6, 1), 64, torch.bfloat16),
        ((97, 33), 40, torch.float16),
        ((70,), 21, torch.bfloat16),
        ((66, 0, 3), 12, torch.float32),
        ((34, 2), 5, torch.float64),
    ],
)
def test_the_shipped_ops(ops, lengths, width, dtype):
    for name, arguments in shipped_calls(lengths, width):
        found = assert_trains_like(getattr(ops, name), getattr(plain, name), arguments, dtype)
        assert_repeats(getattr(ops, name), arguments, dtype, found)


@pytest.mark.parametrize("name", ["capped_attention", "recent_attention", "gated_bmm"])
def test_a_users_variant(name):
    op, reference = getattr(package(HERE / "variants.yaml"), name), getattr(variants, name)
    for lengths, width in (((5, 0, 1, 3), 3), ((150, 0, 65, 7), 64)):
        arguments = variants.arguments(reference, t(*lengths), width)
        found = assert_trains_like(op, reference, arguments, torch.bfloat16)
    assert_repeats(op, arguments, torch.bfloat16, found)
    if EMULATED:
        assert all(cost.multiplies for cost in tile_costs(op, arguments))


def in_float32(source, folder, names):
    """A tile's generated code is the same for all dtypes, so one will do."""
    (path := folder / source.name).write_text(source.read_text().replace("floating", "float32"))
    return package(path, *names)


@pytest.mark.parametrize(
    ("module", "source", "names"),
    [
        (forms, HERE / "forms.yaml", ("relative", "experts", "windowed", "weighted_keys")),
        (
            plain_products,
            ROOT / "benchmarks/plain_products.yaml",
            ("convolution", "projected_attention"),
        ),
    ],
    ids=["forms", "plain"],
)
def test_products_that_are_written_the_plain_way(tmp_path, module, source, names):
    ops = in_float32(source, tmp_path, names)
    for name in names:
        reference = getattr(module, name)
        for lengths, width in (((5, 0, 1, 3), 3), ((70, 0, 33), 20)):
            arguments = module.arguments(reference, t(*lengths), width)
            assert_trains_like(getattr(ops, name), reference, arguments, torch.float32, 3e-5)


@pytest.mark.parametrize("kind", range(6))
def test_a_mask_leaves_out_just_its_pairs(kind):
    """With whole numbers all sums are exact, so one wrong pair would show."""
    op = package(HERE / "masks.yaml").masked
    assert_trains_like(op, masked, masked_call(260, kind, 40), torch.float32, 0)


def attention_call(rows, width, heads=1):
    return (*torch.randn(3, rows, heads, width), t(0, rows))


def tile_costs(op, arguments, dtype=torch.bfloat16):
    costs = emulator.costs(train_step(op, converted(arguments, dtype)))
    found = [cost for cost in costs if cost.name == "tiles"]
    assert found
    return found


@pytest.mark.parametrize("width", [32, 96, 128, 256, 264, 1000])
def test_a_head_of_any_width(ops, width):
    arguments = (*attention_call(40, width), None, True)
    assert_trains_like(ops.jagged_attention, plain.jagged_attention, arguments, torch.bfloat16)


@pytest.mark.emulated
@pytest.mark.parametrize("width", [32, 40, 64, 96, 128, 256])
def test_the_tensor_cores_get_their_operands_with_no_bank_conflict(ops, width):
    x, matrices = torch.randn(64, width), torch.randn(1, width, width)
    costs = [
        *tile_costs(ops.jagged_attention, attention_call(64, width)),
        *tile_costs(ops.jagged_bmm, (x, t(0, 64), matrices)),
    ]
    assert len(costs) == 6 and all(cost.multiplies for cost in costs)
    assert not any(cost.matrix_conflicts + cost.copy_conflicts for cost in costs)


@pytest.mark.emulated
def test_no_other_access_of_a_sweep_has_a_bank_conflict(ops):
    """Those of the sweeps would grow with the pairs, and any others only with the rows."""

    def conflicts(rows):
        arguments = (*attention_call(rows, 32), None, True)
        return sum(cost.shared_conflicts for cost in tile_costs(ops.jagged_attention, arguments))

    assert conflicts(192) == 3 * conflicts(64)


@pytest.mark.emulated
def test_a_softmax_takes_one_pass_and_skips_what_its_mask_hides(ops):
    def multiplies(*options):
        arguments = (*attention_call(256, 32), None, *options)
        return tile_costs(ops.jagged_attention, arguments)[0].multiplies

    each = 2 * 32 // 16 * 32 // 8  # of a warp's two products with one block
    assert multiplies(False) == 16 * 8 * each
    assert multiplies(True) == sum(warp // 2 + 1 for warp in range(16)) * each
    assert multiplies(True, 8) == (16 + 7) * each


@pytest.mark.emulated
def test_a_backward_with_a_learned_bias_can_be_captured(ops):
    arguments = (*attention_call(70, 32, 2), None, True, None, torch.randn(2, 20))
    with emulator.settings(capturing=True, defer_errors=True) as counts:
        assert_trains_like(ops.jagged_attention, plain.jagged_attention, arguments, torch.bfloat16)
    assert counts.waits == 0


@pytest.mark.emulated
def test_a_device_before_sm_80_gets_tiles_without_tensor_cores(ops):
    with emulator.settings(old_device=True):
        arguments = attention_call(40, 32)
        assert_trains_like(ops.jagged_attention, plain.jagged_attention, arguments, torch.float16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_sums_of_a_long_bag_are_cut_into_pieces(ops, dtype):
    offsets = t(0, 3, 2600, 2600, 2650, 3700)
    arguments = (torch.randn(3700, 8), offsets, torch.randn(5, 8, 16))
    found = assert_trains_like(ops.jagged_bmm, plain.jagged_bmm, arguments, dtype)
    assert_repeats(ops.jagged_bmm, arguments, dtype, found)
    if EMULATED:
        short = (torch.randn(512, 8), t(0, 512), torch.randn(1, 8, 16))
        cut, whole = (tile_costs(ops.jagged_bmm, own, dtype)[-1] for own in (arguments, short))
        assert cut.busiest < 1.5 * whole.busiest


def test_a_long_float32_dot_keeps_its_digits(ops):
    width = 20_000
    tenths, ones = torch.full((1, 1, width), 0.1), torch.ones(1, 1, width)
    out = ops.hstu_attention(tenths, ones, torch.ones(1, 1, 1), t(0, 1), 1, 1.0)
    torch.testing.assert_close(out.item(), width / 10, rtol=1e-5, atol=0)


def test_the_heads_and_the_queries_of_few_keys_are_both_cut(ops):
    q, (k, v) = torch.randn(1100, 2, 8), torch.randn(2, 5, 1, 8)
    arguments = (q, k, v, t(0, 1100), t(0, 5))
    assert_trains_like(ops.jagged_attention, plain.jagged_attention, arguments, torch.bfloat16)


def test_a_window_finds_its_keys_in_a_giant_bag(ops):
    q, (k, v) = torch.randn(3, 1, 8), torch.randn(2, 70_000, 1, 8)
    arguments = converted((q, k, v, t(0, 3), t(0, 70_000), True, 40), torch.bfloat16)
    expected = plain.jagged_attention(*converted(arguments, torch.float64))
    assert_near([ops.jagged_attention(*arguments)], [expected], 1e-2)


@pytest.mark.parametrize(
    ("poison", "dtype"),
    [(math.nan, torch.bfloat16), (math.inf, torch.float16), (math.inf, torch.float32)],
)
@pytest.mark.parametrize("which", range(4), ids=["q", "k", "v", "upstream"])
@pytest.mark.parametrize("name", ["jagged_attention", "hstu_attention"])
def test_a_term_that_is_left_out_spreads_no_nan(ops, name, which, poison, dtype):
    """Row 40 meets the rows within 5 of it, and through their softmax those within 10."""
    options = (None, True, 5) if name == "jagged_attention" else (7, 0.2, None, 5)

    def trained(q, k, v, upstream):
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        out = getattr(ops, name)(*leaves, t(0, 70), *options)
        return torch.stack([out.detach(), *torch.autograd.grad(out, leaves, upstream)]).double()

    tensors, far = torch.randn(4, 70, 1, 8).to(dtype), (torch.arange(70) - 40).abs() > 10
    clean = trained(*tensors)
    tensors[which, 40, :, 3] = poison
    found = trained(*tensors)
    assert not found.isfinite().all()
    assert_near(found[:, far], clean[:, far], ERRORS[dtype])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_softmax_whose_first_blocks_have_only_scores_of_minus_infinity(ops, dtype):
    q, k, v, offsets = attention_call(100, 8)
    bias = torch.zeros(1, 20)
    bias[0, -1] = -math.inf
    arguments = converted((q, k, v, offsets, None, True, None, bias), dtype)
    expected = plain.jagged_attention(*converted(arguments, torch.float64))
    assert_near([ops.jagged_attention(*arguments)], [expected], ERRORS[dtype])
    arguments[-1].fill_(-math.inf)
    assert ops.jagged_attention(*arguments).isnan().all()


def test_a_softmax_whose_scores_keep_rising(ops):
    """Each query's rise at a pace of their own, which has no bearing on the bits of the others."""
    q, (k, v) = torch.zeros(20, 1, 8), torch.randn(2, 170, 1, 8)
    q[:, 0, 0], k[:, 0, 0] = torch.logspace(-1, 1.7, 20), torch.linspace(-1, 1, 170)
    arguments = (q, k, v, t(0, 20), t(0, 170), False, None, None, 1.0)
    op = ops.jagged_attention
    out = assert_trains_like(op, plain.jagged_attention, arguments, torch.bfloat16)[0]
    q[1::2] = 0
    assert torch.equal(op(*converted(arguments, torch.bfloat16))[::2], out[::2])


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (torch.float32, 1e-36),
        (torch.float32, 1e36),
        (torch.float64, 1e-300),
        (torch.float64, 1e300),
    ],
)
def test_a_bias_gets_its_gradient_at_any_magnitude(ops, dtype, scale):
    q, k, v, offsets = converted(attention_call(40, 4), dtype)
    arguments = (q, k, v * scale, offsets, None, False, None, torch.randn(1, 9))
    assert_trains_like(ops.jagged_attention, plain.jagged_attention, arguments, dtype)
