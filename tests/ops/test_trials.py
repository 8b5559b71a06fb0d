"""Every op against the interpreter, on calls drawn from its YAML."""

from contextlib import nullcontext

import pytest
import torch

from devtools.cover import kernels_of
from jagforge import emulator
from jagforge.testing import emulated, trials
from jagforge.testing.checks import failing_calls, stated_checks
from jagforge.testing.compare import Mismatch
from jagforge.testing.gradients import gradcheck
from jagforge.testing.samples import sample
from jagforge.testing.tensor_cores import in_tiles
from support import COVER, EMULATED, SPEC, WRITTEN, every_op, for_each, with_gradient

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("shared_work")]


def varied(seed, threads):
    """Each seed has its own number of threads, or its own order and size of the emulated device."""
    threads(1 + seed % 4)
    return emulator.settings(seed=seed, small_device=seed % 2 == 1) if EMULATED else nullcontext()


@for_each(op for op in SPEC.ops.values() if op.public)
def test_examples(kernels, op):
    assert op.examples, "a public op shows at least one call"
    for example in op.examples:
        trials.example(kernels, op, example)


@every_op
def test_every_variant(kernels, op):
    trials.busy_call(kernels, op, 0)
    for seed, fixed in enumerate(trials.variants(op)):
        trials.valid_call(kernels, op, seed, 30, fixed)


@every_op
@pytest.mark.parametrize(("scale", "count"), [(8, 60), (300, 20), (9000, 8)])
def test_valid_calls(kernels, threads, op, scale, count):
    for seed in range(count):
        with varied(seed, threads):
            trials.valid_call(kernels, op, seed, scale)


@every_op
def test_broken_calls(kernels, threads, op):
    for seed in range(30):
        with varied(seed, threads):
            trials.broken_calls(kernels, op, seed, 8, 300 if seed < 6 else 8)


@every_op
def test_each_stated_check_refuses_a_broken_call(kernels, op):
    calls = failing_calls(op, 0)
    if unmet := stated_checks(op) - set(calls):
        pytest.fail(f"no call was found that fails with: {unmet}")
    for call in calls.values():
        trials.failing_call(kernels, op, call)
        if EMULATED:
            emulated.late_failure(kernels, op, call, 0)


@pytest.mark.emulated
@for_each(op for op in COVER.ops.values() if op.owner is None)
def test_a_large_grid_gives_what_a_tiny_one_does(kernels, op):
    emulated.on_any_grid(kernels, op, 0)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@for_each(op for op in WRITTEN if op.public and "tiles" in kernels_of(op))
def test_tiles_of_16_bits(kernels, op, dtype):
    in_tiles(kernels, op, dtype)


@with_gradient
def test_gradcheck(kernels, op):
    for seed, fixed in enumerate([None, None, *trials.gradient_variants(SPEC, op)]):
        gradcheck(kernels, op, seed, 20 if fixed else 8, fixed)


def test_a_wrong_result_is_noticed_and_shown(kernels):
    op = SPEC.ops["invert_permute"]
    call = {"permute": torch.tensor([1, 2, 0], device=kernels.device)}
    with pytest.raises(Mismatch, match=r"permute=torch.tensor\(\[1, 2, 0\]"):
        kernels.hold_to(op, call, [torch.tensor([1, 2, 0])])


def test_random_calls_reach_the_optional_arguments():
    op = SPEC.ops["block_bucketize_sparse_features"]
    calls = [sample(op, seed)[0] for seed in range(60)]
    busy = [call for call in calls if call["indices"].numel() > 1 and call["my_size"] > 1]
    for arg in (arg for arg in op.args if arg.optional):
        assert 4 <= sum(call[arg.name] is not None for call in busy) <= len(busy) - 4, arg.name
