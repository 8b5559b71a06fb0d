"""Unmodified TorchRec on our kernels: serving, compiling and exporting. tests/sharded trains it."""

import pytest
import torch
from torch import nn

import formulas
import jagforge_ops
from support import assert_ran, assert_same, optional_module, run_script, t


@pytest.fixture
def torchrec():
    module = optional_module("torchrec")
    with jagforge_ops.take_over():
        yield module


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
        handle = jagforge_ops.take_over(tables=True)
        from torchrec.distributed import batched_embedding_kernel as kernels
        weights = torch.ones(3, requires_grad=True)
        call = (torch.tensor([1, 1]), torch.tensor([1, 2]), weights)
        torch.ops.fbgemm.permute_1D_sparse_data(*call)[1].sum().backward()
        assert weights.grad.tolist() == [0, 2, 2]
        assert "jagforge" in kernels.SplitTableBatchedEmbeddingBagsCodegen.__module__
        handle.restore()
        assert "fbgemm_gpu" in kernels.SplitTableBatchedEmbeddingBagsCodegen.__module__
    """
    assert_ran(run_script(script))
