"""take_over() where FBGEMM is absent or broken. Names stay defined, so each test has a process."""

import sys
from pathlib import Path

import torch

from support import assert_ran, assert_same, run_script, t


class Model(torch.nn.Module):
    def forward(self, values, lengths, order):
        lengths, values, _ = torch.ops.fbgemm.permute_1D_sparse_data(
            order, lengths, values, None, 3
        )
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
        return torch.ops.fbgemm.jagged_to_padded_dense(values, [offsets], [2], padding_value=-1.0)


def test_code_and_models_that_were_saved_with_fbgemm_run(peer, tmp_path):
    call = (torch.rand(3), t(1, 2), t(1, 0, dtype=torch.int32))
    torch.jit.script(Model()).save(tmp_path / "scripted.pt")
    torch.export.save(torch.export.export(Model(), call), tmp_path / "exported.pt2")
    torch.save(call, tmp_path / "call.pt")
    script = """
        import os, sys, torch, jagforge_ops
        sys.modules["fbgemm_gpu"] = None
        assert jagforge_ops.take_over(ops="invert_permute").defined == ["fbgemm::invert_permute"]
        with jagforge_ops.take_over() as handle:
            assert handle.defined == handle.replaced and not handle.missing

        import fbgemm_gpu
        from test_without_fbgemm import Model
        os.chdir(os.environ["FOLDER"])
        call = torch.load("call.pt")
        models = [Model(), torch.jit.load("scripted.pt")]
        models.append(torch.export.load("exported.pt2").module())
        models.append(torch.compile(Model(), backend="aot_eager", fullgraph=True))
        with torch.inference_mode():
            results = [Model()(*call)]
        call[0].requires_grad_()
        results += [model(*call) for model in models]
        for result in results[1:]:
            assert torch.autograd.grad(result.sum(), call[0])[0].tolist() == [1, 1, 1]
        torch.save([result.detach() for result in results], "results.pt")

        del sys.modules["fbgemm_gpu"]  # the real one is installed, and would abort
        import fbgemm_gpu
        assert not hasattr(torch.ops.fbgemm, "bounds_check_indices")
        x = torch.rand(1, 3)
        (regrouped,) = torch.ops.fbgemm.regroup_keyed_tensor([x], [["a", "b"]], [[1, 2]], [["b"]])
        assert torch.equal(regrouped, x[:, 1:])
        offsets, matrices = torch.tensor([0, 1]), torch.rand(1, 3, 2)
        product, same = torch.ops.fbgemm.jagged_dense_bmm(x, offsets, matrices, 1)
        assert same is offsets and torch.allclose(product, x @ matrices[0])
        assert torch.allclose(torch.ops.fbgemm.jagged_jagged_bmm(x, x, offsets, 1)[0], x.T @ x)
        load = "torch.ops.load_library(os.environ['LIBRARY'])"
        for code in ("torch.ops.fbgemm.bounds_check_indices", "import fbgemm_gpu.metrics", load):
            try:
                exec(code)
            except (AttributeError, ImportError, OSError) as error:
                print(error)
    """
    library = Path(sys.modules["fbgemm_gpu"].__file__).with_name("fbgemm_gpu_py.so")
    printed = assert_ran(
        run_script(script, cwd=Path(__file__).parent, FOLDER=tmp_path, LIBRARY=library)
    )
    assert "Traceback" not in printed
    assert "fbgemm_gpu_py.so, as take_over() has defined FBGEMM's ops" in printed
    assert_same(torch.load(tmp_path / "results.pt"), [Model()(*call)] * 5)
    assert "fbgemm::bounds_check_indices is not among the ops that take_over() has" in printed
    assert "fbgemm_gpu.metrics needs FBGEMM itself, which is not installed" in printed


def test_an_fbgemm_that_fails_halfway_through_loading(write, tmp_path):
    broken = """if True:
        import torch
        torch.library.define("fbgemm::invert_permute", "(Tensor permute) -> Tensor")
        torch.library.impl("fbgemm::invert_permute", "CPU", lambda permute: permute * 0)
        raise OSError("undefined symbol")
    """
    write(broken, "fbgemm_gpu.py")
    script = """
        import contextlib, sys, torch, jagforge_ops

        @contextlib.contextmanager
        def printing():
            try:
                yield
            except ImportError as error:
                print(error)

        handle = jagforge_ops.take_over(tables=False)
        print(set(handle.replaced) - set(handle.defined))
        import fbgemm_gpu
        order = torch.tensor([1, 2, 0])
        print(torch.ops.fbgemm.invert_permute(order), torch.ops.fbgemm.lengths_range(order))
        with printing():
            import fbgemm_gpu.sparse_ops
        sys.modules["jagforge_tables"] = None  # as where the ops are a prebuilt wheel
        jagforge_ops.take_over()
        with printing():
            import fbgemm_gpu.quantize_comm
        with printing():
            jagforge_ops.take_over(tables=True)
        del sys.modules["jagforge_tables"]
        jagforge_ops.take_over()
        assert "jagforge_tables" not in sys.modules
        from fbgemm_gpu.split_embedding_configs import SparseType
        print(SparseType.FP16.as_dtype())
        torch.ops.fbgemm.bounds_check_indices
    """
    printed = run_script(script, cwd=tmp_path).stdout
    assert "{'fbgemm::invert_permute'}\ntensor([2, 0, 1]) tensor([0, 0, 1])" in printed
    for module in ("sparse_ops", "quantize_comm"):
        assert f"fbgemm_gpu.{module} needs FBGEMM itself, which does not load" in printed
    assert (
        "tables=True needs jagforge_tables.fbgemm, which is not installed\ntorch.float16" in printed
    )
    assert "and FBGEMM does not load (undefined symbol)" in printed
