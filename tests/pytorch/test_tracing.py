"""The ops under opcheck, torch.compile, torch.export, TorchScript and the meta device."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

import jagforge_ops
from jagforge.testing import trials
from jagforge.testing.compare import moved, tensors_in
from jagforge.testing.samples import sample
from support import SPEC, assert_same, every_op, t

OPS = torch.ops.jagforge


def bags(count):
    lengths = torch.randint(1, 5, (count,))
    return lengths, torch.randint(99, (int(lengths.sum()),)), torch.rand(int(lengths.sum()))


def permute(order, lengths, ids, weights):
    return OPS.permute_1D_sparse_data(order, lengths, ids, weights)


def permute_back(order, lengths, ids, weights):
    return OPS.permute_1D_sparse_data(order, lengths, weights, None, ids.size(0), True)[:2]


def invert(order):
    return OPS.invert_permute(order)


def bucketize(lengths, ids, weights, sizes):
    return OPS.block_bucketize_sparse_features(lengths, ids, True, True, sizes, 3, weights)


def bucketize_inference(lengths, ids, weights, sizes, edges):
    return OPS.block_bucketize_sparse_features_inference(
        lengths, ids, True, True, sizes, edges.size(0) - 1, weights, None, -1, [edges, edges], True
    )


def batch_select(a, b, picks):
    inputs, count = torch.cat([a.flatten(), b.flatten()]), picks.size(0)
    rows, columns = [a.size(0), b.size(0)], [a.size(1), b.size(1)]
    return OPS.batch_index_select_dim0(inputs, picks.repeat(2), [count, count], rows, columns, True)


def group_select(a, b, picks):
    return OPS.group_index_select_dim0([a, b], [picks, picks.repeat(2)])


def permute_features(order, lengths, ids, weights):
    rows = OPS.permute_2D_sparse_data(order, lengths.view(2, -1), ids, weights)
    flat = OPS.permute_2D_sparse_data_input1D(order, lengths, weights, lengths.size(0) // 2)
    return rows[0], rows[1], rows[2], flat[0], flat[1]


def select_bags(picks, lengths, ids, weights):
    offsets = OPS.asynchronous_complete_cumsum(lengths)
    return OPS.keyed_jagged_index_select_dim1(
        ids, lengths, offsets, picks, lengths.size(0), weights
    )


def sums(lengths, ids, weights):
    return (
        OPS.segment_sum_csr(1, OPS.asynchronous_complete_cumsum(lengths), weights),
        OPS.asynchronous_complete_cumsum(weights.unsqueeze(0)),
        OPS.asynchronous_inclusive_cumsum(weights),
        OPS.asynchronous_exclusive_cumsum(weights),
    )


def ranges(order, lengths, ids, weights):
    before = OPS.asynchronous_complete_cumsum(lengths)
    after = OPS.asynchronous_complete_cumsum(lengths[order])
    return (
        OPS.lengths_range(lengths),
        OPS.lengths_range(lengths, [ids.size(0)]),
        OPS.offsets_range(before, ids.size(0)),
        OPS.expand_into_jagged_permute(order, before, after, ids.size(0)),
    )


def pad(lengths, ids, weights):
    offsets = OPS.asynchronous_complete_cumsum(lengths)
    nested = [torch.arange(lengths.size(0) + 1), offsets]
    return (
        OPS.jagged_to_padded_dense(weights, nested, [2, lengths.size(0)], 0.5),
        OPS.jagged_2d_to_dense(weights.unsqueeze(1), offsets, lengths.size(0)),
    )


def rebuild(lengths, ids, weights, sizes):
    call = OPS.block_bucketize_sparse_features_inference(
        lengths, ids, False, False, sizes, 3, None, None, -1, None, True
    )
    mapping = call[5]
    assert mapping is not None
    rows = OPS.block_bucketize_sparse_features_2d_weights(
        lengths, ids, False, False, sizes, 3, torch.stack([weights, weights], 1), 2
    )
    return OPS.populate_bucketized_permute(lengths, call[0], mapping), rows[2]


def swap_columns(pooled, order):
    starts = torch.arange(pooled.size(1) + 1)
    return OPS.permute_pooled_embs_auto_grad(pooled, starts, order, starts, order.argsort())


def batch_select_by_tensors(inputs, picks, counts, rows, columns):
    return OPS.batch_index_select_dim0_tensor(inputs, picks, counts, rows, columns)


def tables(n):
    return torch.rand(n, n + 1), torch.rand(n + 2, n + 3), torch.randint(n, (n + 4,))


# Each is a function, and what makes its arguments for a size.
MODELS = {
    permute: lambda n: (torch.randint(n, (n + 1,)), *bags(n)),
    permute_back: lambda n: (torch.randperm(n), *bags(n)),
    invert: lambda n: (torch.randperm(n),),
    bucketize: lambda n: (*bags(2 * n), t(10, 20)),
    bucketize_inference: lambda n: (*bags(2 * n), t(10, 0), torch.arange(n) * 9),
    batch_select: tables,
    group_select: tables,
    permute_features: lambda n: (torch.randint(2, (n + 1,)), *bags(2 * n)),
    select_bags: lambda n: (torch.randint(n, (n + 1,)), *bags(n)),
    sums: bags,
    ranges: lambda n: (torch.randperm(n), *bags(n)),
    pad: bags,
    rebuild: lambda n: (*bags(2 * n), t(10, 20)),
    swap_columns: lambda n: (torch.rand(n + 1, n), torch.randperm(n)),
    batch_select_by_tensors: lambda n: (
        *(torch.rand(5 * n), torch.randint(n, (n + 3,))),
        *(t(n, 3), t(n, n), t(2, 3)),
    ),
}
every_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def trained(function, args):
    """The results, and the gradients of the floating arguments."""
    args = [arg.clone().requires_grad_(arg.is_floating_point()) for arg in args]
    results = list(tensors_in(function(*args)))
    if floats := [result for result in results if result.requires_grad]:
        sum(result.square().sum() for result in floats).backward()
    return [*results, *(arg.grad for arg in args)]


@every_op
def test_opcheck(kernels, op):
    for seed in range(2):
        trials.opcheck(kernels, op, seed)


@every_model
def test_one_graph_serves_all_sizes_forward_and_backward(model):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for size in (5, 8, 13):
        args = MODELS[model](size)
        assert_same(trained(compiled, args), trained(model, args), rounds=True)
    assert counter.frame_count == 1


def test_inductor():
    def everything(*groups):
        return [model(*args) for model, args in zip(MODELS, groups, strict=True)]

    compiled = torch.compile(everything, fullgraph=True, dynamic=True)
    groups = [make(5) for make in MODELS.values()]
    assert_same(compiled(*groups), everything(*groups), rounds=True)


@every_model
def test_export_with_dynamic_sizes_survives_saving(model):
    class Module(torch.nn.Module):
        def forward(self, args):
            return model(*args)

    args = MODELS[model](5)
    dynamic = tuple([torch.export.Dim.AUTO] * arg.dim() for arg in args)
    saved = io.BytesIO()
    torch.export.save(torch.export.export(Module(), (args,), dynamic_shapes=(dynamic,)), saved)
    other = MODELS[model](9)
    assert_same(torch.export.load(saved).module()(other), model(*other))


@every_model
def test_torchscript(model):
    args = MODELS[model](6)
    assert_same(trained(torch.jit.script(model), args), trained(model, args))


@every_model
def test_inference_mode(model):
    args = MODELS[model](6)
    with torch.inference_mode():
        found = model(*(arg.clone() for arg in args))
    assert_same(found, model(*args))


def test_the_typed_functions_compile():
    def model(order):
        return jagforge_ops.invert_permute(permute=order)

    assert torch.compile(model, backend="eager", fullgraph=True)(t(1, 2, 0)).tolist() == [2, 0, 1]


@pytest.mark.parametrize("permuted", [False, True])
def test_lists_of_unbacked_sizes(permuted):
    def model(inputs, picks, sizes):
        counts, rows, columns = sizes.tolist()
        return OPS.batch_index_select_dim0(inputs, picks, counts, rows, columns, permuted)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for n in (3, 5):
        sizes = torch.tensor([[n, n], [2, n], [4, n + 1]])
        args = (torch.rand(8 + n * (n + 1)), torch.randint(2, (2 * n,)), sizes)
        assert_same(trained(compiled, args), trained(model, args), rounds=True)
    assert counter.frame_count == 1


def test_a_size_that_depends_on_data_is_unbacked_unless_it_is_given():
    with FakeTensorMode(shape_env=ShapeEnv()):
        args = (torch.empty(3).long(), torch.empty(4).long(), torch.empty(9, 2))
        _, values, weights = OPS.permute_1D_sparse_data(*args, args[2])
        assert free_unbacked_symbols(values.size(0))
        assert weights.size(0).node.expr == values.size(0).node.expr
        assert OPS.permute_1D_sparse_data(*args, None, 7)[1].shape == (7, 2)


@every_op
def test_the_meta_device_gives_the_real_shapes(kernels, op):
    def shapes(results):
        return [(result.dtype, result.shape) for result in tensors_in(results)]

    compared = 0
    for seed in range(20):
        call, outcomes = sample(op, seed)
        expected = outcomes[: len(op.results)]
        if op.name == "jagged_split":  # sizes that are drawn are seldom right
            call = call | {"sizes": [*map(len, expected[0])]}
        try:
            found = kernels.overload(op)(**moved(call, "meta"))
        except RuntimeError as error:
            assert op.totals or any(arg.on_host for arg in op.args)
            assert "depends on data, which meta tensors lack" in str(error)
            continue
        assert shapes(found) == shapes(expected)
        if len(op.result_types) > 1:
            assert [result is None for result in found] == [result is None for result in expected]
        compared += 1
    always_data = "batch_index_select_dim0_tensor masked_select_jagged_1d jagged_unique_indices"
    assert compared >= 5 or op.name in always_data.split()


def test_meta_data_takes_index_tensors_from_the_cpu_but_no_other_data():
    order, lengths, values = t(1, 1), t(1, 2), torch.rand(3, 4)
    found = OPS.permute_1D_sparse_data(order, lengths, values.to("meta"), None, 4)[:2]
    assert [(x.device.type, *x.shape) for x in found] == [("meta", 2), ("meta", 4, 4)]
    with pytest.raises(RuntimeError, match="not on one device"):
        OPS.permute_1D_sparse_data(order.to("meta"), lengths, values, None, 4)


def test_a_fake_call_is_refused_in_the_kernels_words():
    call = sample(SPEC.ops["block_bucketize_sparse_features"], 0)[0] | {"my_size": 0}
    with pytest.raises(RuntimeError, match="my_size is 0, but must be at least 1"):
        OPS.block_bucketize_sparse_features(**moved(call, "meta"))


def test_an_empty_list_has_no_dtype_under_symbolic_sizes_either():
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        permutes, none = (mode.from_tensor(torch.zeros(*s).long()) for s in ((4, 6), (0,)))
        with pytest.raises(RuntimeError, match="pooled_embs is empty, so has no dtype"):
            OPS.permute_multi_embedding([], permutes, none, none, [])
