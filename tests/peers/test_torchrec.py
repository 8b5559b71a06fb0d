"""Unmodified TorchRec on our kernels: training on two ranks, serving, compiling and exporting."""

import pytest
import torch
from torch import nn

import formulas
import jagforge_ops
from support import assert_ran, assert_same, optional_module, run_python, run_script, t

RANKS = (0, 1)


@pytest.fixture
def torchrec():
    module = optional_module("torchrec")
    with jagforge_ops.take_over():
        yield module


def trained_in_plain_pytorch(dlrm):
    tables = {key: dlrm.initial_table(key).requires_grad_() for key in dlrm.KEYS}
    dense, outputs = dlrm.Interaction(), []
    optimizer = torch.optim.SGD([*tables.values(), *dense.parameters()], lr=dlrm.RATE)

    def embedded(key, bag):
        if key in dlrm.POOLED:
            return tables[key][bag].sum(0)
        return (tables[key][bag[:3]] * 0.5 ** torch.arange(len(bag[:3]))[:, None]).sum(0)

    for step in range(dlrm.STEPS):
        optimizer.zero_grad()
        for batch in (dlrm.make_batch(step, rank) for rank in RANKS):
            vectors = [
                torch.stack([embedded(key, batch.bags[key][b]) for b in batch.chosen[key]])
                for key in dlrm.POOLED + dlrm.SEQUENCES
            ]
            outputs.append(dense(batch.dense, vectors))
            loss = nn.functional.binary_cross_entropy_with_logits(outputs[-1], batch.labels)
            (loss / len(RANKS)).backward()
        optimizer.step()
    return outputs, tables, dense.state_dict()


def run_example(folder, *options):
    launch = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", len(RANKS))
    assert_ran(run_python(*launch, "examples/torchrec_dlrm.py", "--save", folder, *options))
    return [torch.load(folder / f"rank{rank}.pt") for rank in RANKS]


def whole_tables(dlrm, saved, setup):
    """Between them, the ranks hold every row and column."""
    tables = {key: torch.full((dlrm.ROWS, dlrm.DIM), torch.inf) for key in dlrm.KEYS}
    for key, (row, column), shard in (s for runs in saved for s in runs[str(setup)]["shards"]):
        tables[key][row : row + shard.size(0), column : column + shard.size(1)] = shard
    return tables


def test_the_example_trains_as_plain_pytorch_and_stock_fbgemm_do(torchrec, tmp_path):
    dlrm = optional_module("examples.torchrec_dlrm")
    outputs, tables, dense = trained_in_plain_pytorch(dlrm)
    saved, stock = run_example(tmp_path), run_example(tmp_path, "--stock")
    assert len(saved[0]) == len(dlrm.SETUPS) == 8
    for setup in dlrm.SETUPS:
        ours, theirs = (whole_tables(dlrm, runs, setup) for runs in (saved, stock))
        if not setup.buckets:
            torch.testing.assert_close(ours, tables, atol=1e-5, rtol=0)
        if setup.variable:  # FBGEMM loses the gradient of the sequences
            assert (theirs["viewed"] - tables["viewed"]).abs().max() > 1e-3
        else:
            torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
        for rank in RANKS:
            run, ops = saved[rank][str(setup)], set(saved[rank][str(setup)]["ops"])
            plain = {"outputs": outputs[rank :: len(RANKS)], "dense": dense}
            expected = stock[rank][str(setup)] if setup.buckets else plain
            torch.testing.assert_close(run["outputs"], expected["outputs"])
            torch.testing.assert_close(run["dense"], expected["dense"])
            served = ops.intersection(jagforge_ops.take_over().replaced)
            assert {name.replace("fbgemm::", "jagforge::") for name in served} <= ops
            assert ("jagforge::block_bucketize_sparse_features" in ops) == (setup.sharding == "row")
            assert ("jagforge::_backward__permute_1D_sparse_data" in ops) == setup.variable
            assert ("fbgemm::zero_collision_hash" in ops) == bool(setup.buckets)
            assert not any("jagforge::" in name for name in stock[rank][str(setup)]["ops"])

    # Each rank's rows of the hashed table were trained, with even buckets and with uneven ones.
    for setup, rows_of_rank_0 in ((dlrm.SETUPS[-2], 25), (dlrm.SETUPS[-1], 30)):
        for runs, first in zip(saved, (0, rows_of_rank_0), strict=True):
            [(corner, shard)] = [s[1:] for s in runs[str(setup)]["shards"] if s[0] == "bought"]
            assert corner == [first, 0]
            assert not shard.allclose(dlrm.initial_table("bought")[first : first + len(shard)])


def keyed(torchrec):
    lengths = torch.randint(5, (3 * 7,))
    ids = torch.randint(100, (int(lengths.sum()),))
    return torchrec.KeyedJaggedTensor(["a", "b", "c"], ids, torch.rand(len(ids)), lengths)


@pytest.mark.parametrize("sequence", [False, True])
def test_the_inference_path(torchrec, sequence):
    from torchrec.distributed.embedding_sharding import bucketize_kjt_inference

    batch, sizes = keyed(torchrec), t(25, 10, 40)
    with torch.inference_mode(), torch.profiler.profile() as profile:
        found, places, ranks = bucketize_kjt_inference(batch, 4, sizes, is_sequence=sequence)
    assert any(event.name.startswith("jagforge::block_bucketize") for event in profile.events())
    lengths, ids, weights, _, *rest = formulas.block_bucketize_sparse_features_inference(
        *(batch.lengths(), batch.values(), False, sequence, sizes, 4, batch.weights()),
        return_bucket_mapping=sequence,
    )
    assert_same([found.lengths(), found.values(), found.weights()], [lengths, ids, weights])
    assert_same([places, ranks], rest)


def test_a_meta_batch_is_permuted_by_an_order_on_the_cpu(torchrec):
    batch = keyed(torchrec)
    expected = batch.permute([2, 0])  # this also caches the lengths of the keys
    found = batch.to(torch.device("meta")).permute([2, 0], t(2, 0, dtype=torch.int32))
    for part in ("lengths", "values", "weights"):
        assert getattr(found, part)().is_meta
        assert getattr(found, part)().shape == getattr(expected, part)().shape


def test_a_compiled_permute(torchrec):
    def permuted(ids, weights, lengths):
        batch = torchrec.KeyedJaggedTensor(["a", "b", "c"], ids, weights, lengths).permute(
            [2, 0, 1]
        )
        return batch.lengths(), batch.values(), batch.weights()

    batch = keyed(torchrec)
    call = (batch.values(), batch.weights(), batch.lengths())
    with torch._dynamo.config.patch(
        capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    ):
        compiled = torch.compile(permuted, fullgraph=True)
        compiled(*call)
        with torch.profiler.profile() as profile:
            found = compiled(*call)
    assert any(event.name.startswith("jagforge::permute_2D") for event in profile.events())
    expected = formulas.permute_2D_sparse_data_input1D(t(2, 0, 1), call[2], call[0], 7, call[1])
    assert_same(found, expected)


def test_an_exported_model_runs_through_aotinductor(torchrec, tmp_path):
    class Model(nn.Module):
        def forward(self, order, lengths, scores):
            lengths, scores, _ = torch.ops.fbgemm.permute_1D_sparse_data(order, lengths, scores)
            return torchrec.JaggedTensor(scores, lengths=lengths).to_padded_dense(3).sum(1)

    call = (t(2, 0, 1), t(1, 4, 2), torch.arange(7.0))
    path = str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(torch.export.export(Model(), call), package_path=path)
    served = torch._inductor.aoti_load_package(path)
    assert served(*call).tolist() == [11, 0, 6]
    with pytest.raises(RuntimeError):
        served(t(2, 0, 3), *call[1:])


def test_it_may_come_before_the_import_of_torchrec(torchrec):
    script = """
        import torch, jagforge_ops
        jagforge_ops.take_over()
        import torchrec.distributed
        weights = torch.ones(3, requires_grad=True)
        call = (torch.tensor([1, 1]), torch.tensor([1, 2]), weights)
        torch.ops.fbgemm.permute_1D_sparse_data(*call)[1].sum().backward()
        assert weights.grad.tolist() == [0, 2, 2]
    """
    assert_ran(run_script(script))
