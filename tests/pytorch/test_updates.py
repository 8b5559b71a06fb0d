"""Mutable arguments: what is refused, and that nothing copies them."""

from pathlib import Path

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.autograd import forward_ad

import jagforge
from jagforge.backend import render_reference
from jagforge.check import read_spec
from jagforge.testing import trials
from jagforge.testing.compare import Kernels
from support import DEVICE, OnDevice, t

SOURCE = Path(__file__).with_name("state.yaml")
SPEC = read_spec(SOURCE)
IDS = t(2, 0, 2)
DESCENDED = torch.tensor([[-1.0] * 4, [0.0] * 4, [-2.0] * 4])


@pytest.fixture(scope="module")
def own():
    return jagforge.load(SOURCE)


@pytest.fixture
def table():
    return torch.zeros(3, 4)


@pytest.mark.kernels
@pytest.mark.parametrize("op", [op for op in SPEC.ops.values() if op.public], ids=lambda o: o.name)
def test_the_trials(own, op):
    kernels = Kernels(own, DEVICE)
    for example in op.examples:
        trials.example(kernels, op, example)
    for seed in range(4):
        trials.broken_calls(kernels, op, seed, 4, valid=trials.valid_call(kernels, op, seed))
        if op.reference:
            trials.reference(kernels, SPEC, op, seed, 8)


@pytest.mark.kernels
@pytest.mark.parametrize("size", [0, 1, 24, 25, 2049])
@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.uint8, torch.int32, torch.uint32, torch.int64], ids=str
)
def test_distinct_values_come_ascending_and_their_positions_in_order(own, threads, dtype, size):
    limits = torch.iinfo(dtype)
    wide = torch.cat([t(limits.min, limits.max), torch.randint(limits.min, limits.max, (size,))])
    for count, choices in enumerate((wide, wide & ~15, wide % 5, wide[1:2]), 1):
        threads(count)
        keys = choices[torch.randint(len(choices), (size,))]
        rank, value, place = OnDevice(own).groups(keys.to(dtype))
        assert torch.equal(value, keys)
        assert torch.equal(rank, keys.unique(return_inverse=True)[1])
        assert torch.equal(place, (keys[:, None] == keys).tril(-1).sum(1))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_an_update_raises_the_version_and_a_refusal_does_not(own, table, mode):
    with mode():
        assert own.descend(table, IDS, torch.ones(3, 4)) is None
        with pytest.raises(RuntimeError, match=r"ids\[1\] is 3"):
            own.descend(table, t(0, 3), torch.ones(2, 4))
    assert torch.equal(table, DESCENDED) and table._version == 1


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.zeros(4, 3).T, "be contiguous"),
        (lambda: torch.zeros(4).expand(3, 4), "be contiguous"),
        (lambda: torch._neg_view(torch.zeros(3, 4)), "not be lazily negated"),
        (
            lambda: torch.frombuffer(bytearray(49), dtype=torch.float32, offset=1).view(3, 4),
            "be aligned",
        ),
    ],
)
def test_a_table_that_would_be_copied_is_refused(own, make, words):
    with pytest.raises(RuntimeError, match=f"table is updated in place, so it must {words}"):
        own.descend(table := make(), IDS, torch.ones(3, 4))
    assert not table.any()


def test_overlap_is_refused_and_neighbours_are_not(own):
    whole = torch.arange(9)
    for other in (whole[3:6], whole[1:4], whole[::4], whole[5].expand(3)):
        with pytest.raises(RuntimeError, match=r"counts is .* must not overlap steps\[1\]"):
            own.advance(whole[3:6], [whole[:3], other])
    assert own.advance(whole[3:6], [whole[:3], whole[6:]]).tolist() == [3, 4, 5]
    assert whole.tolist() == [0, 1, 2, 9, 12, 15, 6, 7, 8]


def test_a_lazy_clone_stops_sharing_and_other_tensors_may_be_lazy(own, table):
    clone = table._lazy_clone()
    own.descend(clone, IDS, torch._neg_view(-torch.ones(3, 4)))
    assert torch.equal(clone, DESCENDED) and not table.any()


def test_a_derivative_is_refused(own, table):
    weight, grads = torch.nn.Parameter(table), torch.ones(3, 4)
    with pytest.raises(RuntimeError, match="no derivative, but table needs one"):
        own.descend(weight, IDS, grads)
    with pytest.raises(RuntimeError, match="no derivative, but grads needs one"):
        own.descend(table, IDS, grads.clone().requires_grad_())
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="but grads needs one"):
        own.descend(table, IDS, forward_ad.make_dual(grads, grads))
    loss = weight.square().sum()
    with torch.no_grad():
        own.descend(weight, IDS, grads)
    assert torch.equal(weight, DESCENDED)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autocast_casts_up_to_a_mutable_argument_and_never_the_argument(own, table):
    with torch.autocast("cpu"):
        own.descend(table, IDS, torch.ones(3, 4).bfloat16())
        with pytest.raises(RuntimeError, match="grads has dtype float32, but must be bfloat16"):
            own.descend(table.bfloat16(), IDS, torch.ones(3, 4))
    assert torch.equal(table, DESCENDED)


def test_vmap_is_refused(own, table):
    with pytest.raises(RuntimeError, match="descend: updates in place, so it does not work under"):
        torch.vmap(lambda grads: own.descend(table, IDS, grads) or grads)(torch.ones(2, 3, 4))


@pytest.mark.parametrize("name", ["descend", "advance"])
def test_opcheck(own, name):
    op = SPEC.ops[name]
    arguments = trials.sample(op, 0, 6, trials.common_dtypes(op), busy=True)[0]
    report = torch.library.opcheck(getattr(own._ops, name).default, (), arguments)
    assert set(report.values()) == {"SUCCESS"}


def test_compiled_code_allocates_nothing(own, table):
    compiled = torch.compile(own.descend, fullgraph=True)
    _, (code,) = run_and_get_code(compiled, table, IDS, torch.ones(3, 4))
    assert torch.equal(table, DESCENDED) and table._version > 0
    assert "descend.default(arg" in code and "empty_strided_cpu(" not in code


def test_an_exported_or_scripted_program_updates_in_place(own):
    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.zeros(3, 4))

        def forward(self, ids, grads):
            own.descend(self.table, ids, grads)
            return self.table[0] * 2

    program = torch.export.export(Step(), (IDS, torch.ones(3, 4)))
    called = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    assert called == ["state.descend.default", "aten.select.int", "aten.mul.Tensor"]
    for module in (program.run_decompositions().module(), program.module()):
        memory = module.table.zero_().data_ptr()
        assert torch.equal(module(IDS, torch.ones(3, 4)), 2 * DESCENDED[0])
        assert torch.equal(module.table, DESCENDED) and module.table.data_ptr() == memory
    assert torch.jit.script(own.descend)(table := torch.zeros(3, 4), IDS, torch.ones(3, 4)) is None
    assert torch.equal(table, DESCENDED)


def test_the_reference_page_shows_what_is_left_in_an_argument():
    page = render_reference(SPEC)
    assert "# table, afterwards: tensor([[0.5], [2.0], [1.0]])" in page
    assert "key_" not in page and page.count("| Result |") == 4
