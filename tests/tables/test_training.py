"""Lookups and updates, held to plain PyTorch in float64."""

import os

import pytest
import torch

from devtools.cover import ALL_OPS
from support import DEVICE, EMULATED, t
from table_calls import (
    ALIGNED,
    MIXED,
    close,
    copies,
    draw,
    on_device,
    tables,
    train_beside_plain,
)
from table_formulas import look_up

pytestmark = pytest.mark.kernels

ADAM = {"beta1": 0.8, "beta2": 0.95, "eps": 1e-3, "weight_decay": 0.05}
SETTINGS = [
    ("sgd", {}),
    ("adagrad", {"eps": 1e-3}),
    ("rowwise_adagrad", {"eps": 1e-3}),
    ("rowwise_adagrad", {"l2_decay": 0.3}),
    ("rowwise_adagrad", {"decoupled_decay": 0.3}),
    ("rowwise_adagrad", {"max_norm": 0.7}),
    *((name, ADAM) for name in ("adam", "partial_rowwise_adam", "lamb", "partial_rowwise_lamb")),
    ("lars", {"eta": 0.3, "momentum": 0.7, "weight_decay": 0.1}),
    ("ftrl", {"l1": 0.5, "l2": 0.2, "beta": 0.6}),
]
if EMULATED and not os.environ.get(ALL_OPS):  # between them, these have each kind of state and sum
    SETTINGS = [own for own in SETTINGS if own[0] in ("sgd", "rowwise_adagrad", "lamb")]


@pytest.mark.parametrize("shapes", [MIXED, ALIGNED], ids=["mixed", "aligned"])
@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_an_optimizer_follows_its_formula(name, settings, shapes):
    module = tables(shapes, [*range(len(shapes)), 1, 0], name=name, settings=settings)
    train_beside_plain(module, [draw(module, batch=3) for _ in range(4 if EMULATED else 30)], 2e-4)


@pytest.mark.parametrize("variable", [False, True])
@pytest.mark.parametrize(
    ("pooling", "weighted"),
    [("sum", False), ("sum", True), ("mean", False), ("mean", True), (None, False)],
)
def test_each_kind_of_lookup(pooling, weighted, variable, threads):
    threads(3)
    shapes = MIXED if pooling else [(rows, 20) for rows, _ in MIXED]
    module = tables(shapes, [4, 0, 1, 1, 3, 2], pooling, "rowwise_adagrad", max_gradient=1.5)
    indices = (torch.int32, torch.int64)
    train_beside_plain(module, [draw(module, 6, 5, weighted, variable, own) for own in indices])


@pytest.mark.parametrize("shapes", [[(3, 64), (2, 136)], [(3, 5)]])
def test_long_bags_and_hot_rows_have_the_same_bits_for_any_threads(shapes, threads):
    results = []
    for count in (1, 3):
        threads(count)
        torch.manual_seed(0)
        module = tables(shapes, name="rowwise_adagrad")
        train_beside_plain(module, [draw(module, 4, 700, weighted=True)], 1e-4)
        results.append(module.weight)
    assert torch.equal(*results)


@pytest.mark.parametrize(("batch", "longest"), [(0, 3), (4, 0)])
@pytest.mark.parametrize("pooling", ["mean", None])
def test_a_call_with_no_ids(pooling, batch, longest):
    module = tables([(4, 8), (3, 8)], pooling=pooling)
    train_beside_plain(module, [draw(module, batch, longest)])


@pytest.mark.parametrize("name", ["lamb", *([] if EMULATED else ["lars"])])
@pytest.mark.parametrize(("weight", "grad"), [(0.0, 1.0), (1.0, 0.0)])
def test_a_norm_of_zero_is_trusted_as_one(name, weight, grad):
    module = tables([(2, 4)], name=name, lr=0.5)
    module.weight.fill_(weight)
    module(t(1).to(DEVICE), t(0, 1).to(DEVICE)).backward(torch.full((1, 4), grad, device=DEVICE))
    close(module.table(0), torch.tensor([[weight] * 4, [weight - 0.5 * grad] * 4]))


@pytest.mark.parametrize("shapes", [MIXED, ALIGNED], ids=["mixed", "aligned"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("stochastic", [False, True])
def test_a_step_of_16_bit_tables_is_rounded_once(shapes, dtype, stochastic):
    options = {"dtype": dtype, "output_dtype": torch.float32, "stochastic_rounding": stochastic}
    module = tables(shapes, **options)
    call, plain = draw(module), [table.requires_grad_() for table in copies(module)]
    found, (expected, _) = module(*on_device(call)), look_up(plain, module.features, "sum", *call)
    close(found.detach(), expected.detach())
    found.square().sum().backward()
    expected.square().sum().backward()
    for new, old in zip(copies(module), plain, strict=True):
        exact, info = (old - 0.1 * old.grad).detach(), torch.finfo(dtype)
        gaps = 2 ** exact.abs().clamp(min=info.tiny).log2().floor() * info.eps
        assert ((new - exact).abs() <= gaps * (1 if stochastic else 0.5) + 1e-6).all()
        assert torch.equal(new[old.grad == 0], old.detach()[old.grad == 0])


@pytest.mark.parametrize(
    ("dtype", "start", "step"),
    [(torch.float16, 1, 1e-4), (torch.bfloat16, -1, 1e-3), (torch.float16, 0, 1e-8)],
)
@pytest.mark.parametrize("stochastic", [False, True])
def test_small_steps_add_up_only_with_stochastic_rounding(dtype, start, step, stochastic):
    module = tables([(8, 512)], pooling=None, lr=step, dtype=dtype, stochastic_rounding=stochastic)
    module.weight.fill_(start)
    for _ in range(20):
        module(torch.arange(8, device=DEVICE), t(0, 8).to(DEVICE)).sum().backward()
    moved = (start - module.weight.double()) / (20 * step)
    assert moved.mean().item() == pytest.approx(
        int(stochastic), abs=0.05
    )  # six standard deviations
    assert (len(module.table(0).unique(dim=0)) == 8) == stochastic  # each row draws for itself


@pytest.mark.parametrize("pooling", ["mean", None])
@pytest.mark.parametrize("variable", [False, True])
def test_with_no_optimizer_the_gradient_is_dense(pooling, variable):
    module = tables(MIXED if pooling else [(7, 6), (9, 6)], [1, 0, 1], pooling, name=None)
    call = draw(module, weighted=bool(pooling), variable=variable)
    plain, before = [table.requires_grad_() for table in copies(module)], module.weight.clone()
    module(*on_device(call)).sin().sum().backward()
    look_up(plain, module.features, pooling, *call)[0].sin().sum().backward()
    grads = [torch.zeros_like(own) if own.grad is None else own.grad for own in plain]
    close(module.weight.grad, torch.cat([own.flatten() for own in grads]))
    assert torch.equal(module.weight, before)


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU would stop")
@pytest.mark.parametrize("pooling", ["sum", None])
@pytest.mark.parametrize("sizes", [None, [[1, 1], [2, 0]]])
@pytest.mark.parametrize(
    ("ids", "offsets", "words"),
    [
        ((0, 1, 2, 3), (0, 1, 2, 3, 4), r"ids\[3\] is 3, but part 1 of weight has 3 rows"),
        ((0, -1, 2, 0), (0, 1, 2, 3, 4), r"ids\[1\] is -1"),
        ((0, 1, 2, 0), (0, 1, 2, 3, 3), "the last offset is 3, but there are 4 ids"),
        ((0, 1, 2, 0), (0, 1, 5, 3, 4), r"(offsets|ends)\["),
    ],
)
def test_a_bad_call_raises_and_changes_nothing(pooling, sizes, ids, offsets, words):
    module = tables([(9, 4), (3, 4)], pooling=pooling, name="rowwise_adagrad")
    before = {name: value.clone() for name, value in module.state_dict().items()}
    with pytest.raises(RuntimeError, match=words):
        module(given := t(*ids), t(*offsets), None, sizes).sum().backward()
    assert given.tolist() == list(ids)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("pooling", ["mean", None])
def test_bad_ids_can_be_skipped_and_counted(pooling):
    module = tables([(9, 2), (3, 2)], pooling=pooling, lr=1, skip_bad_ids=True)
    module.weight.fill_(1)
    found = module(t(8, 9, -1, 3, 2).to(DEVICE), t(0, 2, 3, 3, 5).to(DEVICE))
    assert found.tolist() == (
        [[1, 1, 0, 0], [0, 0, 1, 1]] if pooling else [[1, 1], [0, 0], [0, 0], [0, 0], [1, 1]]
    )
    found.sum().backward()
    assert module.weight.view(-1, 2)[:, 0].tolist() == [1] * 8 + [0, 1, 1, 0]
    assert module.skipped_ids.item() == 3
