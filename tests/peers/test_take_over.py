"""take_over(): FBGEMM's names run our ops, and come back."""

import gc
import threading

import pytest
import torch
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import jagforge_ops
from jagforge.testing.compare import rounds_in, tensors_in
from jagforge.testing.samples import sample
from jagforge_ops import _take_over
from support import SPEC, assert_ran, assert_same, optional_module, run_script, t

REPLACING = [op for op in SPEC.ops.values() if op.replaces]


@pytest.fixture(autouse=True)
def restored(peer):
    yield
    jagforge_ops.take_over().restore()


def is_ours():
    """FBGEMM's own permute refuses an int64 order."""
    try:
        torch.ops.fbgemm.permute_1D_sparse_data(t(0), t(1), t(5))
    except RuntimeError:
        return False
    return True


def ran(function):
    with torch.profiler.profile() as profile:
        function()
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("op", REPLACING, ids=lambda op: op.name)
def test_kernel_fake_and_gradient_are_ours(peer, op):
    theirs, ours = getattr(peer, op.name).default, getattr(torch.ops.jagforge, op.name)
    fixed = {g.argument: torch.float32 for g in op.gradients} | {"inverse_permute": False}
    call = sample(op, 3, fixed=fixed)[0]
    call = {a.name: call[a.name] for a in theirs._schema.arguments}
    with jagforge_ops.take_over() as handle:
        assert op.replaces in handle.replaced
        for mode in (torch.enable_grad, torch.inference_mode):
            with mode():
                assert f"jagforge::{op.name}" in ran(lambda: theirs(**call))
                assert_same(theirs(**call), ours(**call), rounds_in(op))
        with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True):
            fakes = list(tensors_in(theirs(**call)))
        real = list(tensors_in(ours(**call)))
        assert [(f.dtype, f.dim()) for f in fakes] == [(r.dtype, r.dim()) for r in real]
        for leaf in tensors_in([call[gradient.argument] for gradient in op.gradients]):
            leaf.requires_grad_()
        found, wanted = ([type(r.grad_fn) for r in tensors_in(f(**call))] for f in (theirs, ours))
        assert found == wanted


def test_it_outlives_its_handle_and_a_second_call_is_harmless():
    assert not is_ours()
    jagforge_ops.take_over()
    gc.collect()
    assert is_ours()
    with jagforge_ops.take_over():
        pass
    assert is_ours()
    handle = jagforge_ops.take_over()
    names = [op.replaces for op in REPLACING] + [each.name for each in SPEC.replacements]
    assert handle.replaced == names
    handle.restore()
    handle.restore()
    assert not is_ours()
    with jagforge_ops.take_over():
        assert is_ours()
    assert not is_ours()


def test_only_the_chosen_ops_are_taken_and_a_block_gives_back_only_its_own(peer):
    def inverts():
        return "jagforge::invert_permute" in ran(lambda: peer.invert_permute(t(1, 0)))

    assert jagforge_ops.take_over(ops="invert_permute").replaced == ["fbgemm::invert_permute"]
    assert (inverts(), is_ours()) == (True, False)
    tag = torch.compiler.config.cache_key_tag
    with jagforge_ops.take_over(ops=["fbgemm::permute_1D_sparse_data", "invert_permute"]):
        assert (inverts(), is_ours()) == (True, True)
        assert torch.compiler.config.cache_key_tag != tag
    assert (inverts(), is_ours()) == (True, False)
    assert torch.compiler.config.cache_key_tag == tag
    jagforge_ops.take_over(ops=[]).restore()
    assert not inverts()


@pytest.mark.parametrize(("taken", "left"), [("cpu", "CUDA"), ("cuda", "CPU")])
def test_another_device_keeps_all_of_its_kernels(taken, left):
    def kernels(*keys):
        tables = (torch._C._dispatch_dump_table(op.replaces) for op in REPLACING)
        return [row for table in tables for row in table.splitlines() if row.startswith(keys)]

    others = (f"{left}:", f"Autograd{left}:", "Meta:")
    before, own = kernels(*others), kernels(f"{taken.upper()}:")
    with jagforge_ops.take_over(devices=[taken]):
        assert is_ours() == (taken == "cpu")
        assert kernels(*others) == before
        assert set(kernels(f"{taken.upper()}:")).isdisjoint(own)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_code_reaches_ours_with_only_the_cpu_taken(peer, mode):
    def model(values, offsets):
        return peer.jagged_to_padded_dense(values, [offsets], [2])

    with jagforge_ops.take_over(devices="cpu"), mode():
        compiled, call = torch.compile(model, backend="aot_eager"), (torch.rand(3, 2), t(0, 1, 3))
        compiled(*call)
        assert "jagforge::jagged_to_padded_dense" in ran(lambda: compiled(*call))


@pytest.mark.parametrize(
    ("choice", "words"),
    [
        ({"ops": ["permute_1D_sparse_data", "permute_3D"]}, "no op replaces 'permute_3D'"),
        ({"devices": ["cpu", "cuda:1"]}, "must be 'cpu', 'cuda' or both"),
        ({"devices": []}, "must be 'cpu', 'cuda' or both"),
    ],
)
def test_an_unknown_choice_replaces_nothing(choice, words):
    with pytest.raises(ValueError, match=words):
        jagforge_ops.take_over(**choice)
    assert not is_ours()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_decomposed_export_names_our_ops(peer, mode):
    class Model(torch.nn.Module):
        def forward(self, values, lengths):
            offsets = peer.asynchronous_complete_cumsum(lengths)
            return peer.jagged_to_padded_dense(values, [offsets], [2])

    with jagforge_ops.take_over(), mode():
        program = torch.export.export(Model(), (torch.rand(3, 2), t(1, 2))).run_decompositions()
    assert [str(node.target) for node in program.graph.nodes if node.op == "call_function"] == [
        "jagforge.asynchronous_complete_cumsum.default",
        "jagforge.jagged_to_padded_dense.default",
    ]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_size_that_fake_mode_cannot_give_is_blamed_on_the_op_that_was_called(peer, mode):
    with jagforge_ops.take_over(), FakeTensorMode(), mode():
        for op in (peer.lengths_range.default, torch.ops.jagforge.lengths_range.default):
            with pytest.raises(DynamicOutputShapeException) as caught:
                op(torch.ones(3, dtype=torch.int64))
            assert caught.value.func is op


def test_an_unused_group_gets_zeros_as_from_fbgemm(peer):
    def gradients():
        tables = [torch.ones(3, 2, requires_grad=True) for _ in range(2)]
        peer.group_index_select_dim0(tables, [t(1, 1), t(0, 2)])[1].sum().backward()
        return [table.grad for table in tables]

    expected = gradients()
    with jagforge_ops.take_over():
        assert_same(gradients(), expected)


def test_other_ops_stay_with_fbgemm(peer):
    with jagforge_ops.take_over():
        names = ran(lambda: peer.jagged_slice(torch.rand(3), t(1, 2), t(0, 1), 1))
    assert not any(name.startswith("jagforge::") for name in names)


def test_torchscript_reaches_ours():
    def model(order):
        return torch.ops.fbgemm.invert_permute(order)

    scripted = torch.jit.script(model)
    with jagforge_ops.take_over(), pytest.raises(RuntimeError, match="like an earlier entry"):
        scripted(t(0, 0, 1))


def test_a_differing_schema_replaces_nothing(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(_take_over.REPLACEMENTS, "fbgemm::offsets_range", "lengths_range")
        with pytest.raises(RuntimeError, match=r"schemas differ:\n  fbgemm::offsets_range"):
            jagforge_ops.take_over()
    assert not is_ours()


KEYS, WIDTHS = [["a", "b", "c"], ["d", "a"]], [[2, 3, 0], [4, 1]]


@pytest.mark.parametrize("groups", ["ba", "bab db a", "cd", "b  d"])
def test_regrouping_by_keys_gives_what_fbgemm_gives(peer, groups):
    values = [torch.rand(3, 5, requires_grad=True) for _ in range(2)]
    call = (KEYS, WIDTHS, [*map(list, groups.split(" "))])
    *tensors, lengths = peer.kt_regroup_arguments(values[0], *call)
    regrouped = peer.regroup_keyed_tensor(values, *call)
    with jagforge_ops.take_over():
        *found, found_lengths = peer.kt_regroup_arguments(values[0], *call)
        assert_same(found, tensors)
        assert found_lengths == lengths
        assert "jagforge::permute_multi_embedding" in ran(
            lambda: peer.regroup_keyed_tensor(values, *call)
        )
        ours = peer.regroup_keyed_tensor(values, *call)
        with pytest.raises(RuntimeError, match="no tensor has the key 'z'"):
            peer.regroup_keyed_tensor(values, KEYS, WIDTHS, [["z"]])
    assert_same(ours, regrouped)
    gradient = torch.autograd.grad(torch.cat(ours, 1).sum(), values[0])[0]
    assert gradient[0].tolist() == [groups.count(key) for key in "aabbb"]


@pytest.mark.parametrize("chosen", [None, ["permute_multi_embedding", "regroup_keyed_tensor"]])
@pytest.mark.parametrize("name", ["permute_multi_embedding", "regroup_kts"])
def test_torchrec_regroups_on_meta_tensors_compiled_and_exported(name, chosen):
    keyed = optional_module("torchrec.sparse.jagged_tensor")

    class Model(torch.nn.Module):
        def forward(self, x):
            return getattr(keyed, name)([keyed.KeyedTensor(["a", "b"], [2, 3], x)], [["b", "a"]])[0]

    x = torch.rand(4, 5, requires_grad=True)
    with jagforge_ops.take_over(ops=chosen):
        assert Model()(x.to("meta")).shape == (4, 5)
        exported = torch.export.export(Model(), (x,))
        compiled = torch.compile(Model(), backend="aot_eager", fullgraph=True)
        for model in (compiled, exported.module(), exported.run_decompositions().module()):
            assert_same(model(x), x.roll(-2, 1))
            assert_same(torch.autograd.grad(model(x), x, x)[0], x.roll(2, 1))


# Each returns the jagged values and the offsets.
WITH_OFFSETS = {
    "dense_to_jagged": lambda f, x, offsets, y: f(y, [offsets], len(x)),
    "jagged_softmax": lambda f, x, offsets, y: f(x, offsets, 2),
    "jagged_dense_bmm": lambda f, x, offsets, y: f(x, offsets, y, 2),
    "jagged_dense_elementwise_mul": lambda f, x, offsets, y: f(x, [offsets], y),
    "jagged_dense_elementwise_add_jagged_output": lambda f, x, offsets, y: f(x, [offsets], y=y),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", WITH_OFFSETS)
def test_the_callers_own_offsets_come_back_so_nested_tensors_add(peer, name, mode):
    def added(x, offsets, y):
        values, same = WITH_OFFSETS[name](getattr(peer, name), x, offsets, y)
        (same,) = tensors_in(same)
        nested = torch.nested.nested_tensor_from_jagged
        return (nested(values, same) + nested(x, offsets)).values()

    with mode():
        call = (torch.rand(3, 2), t(0, 1, 3), torch.rand(2, 2, 2))
        expected = added(*call)
        with jagforge_ops.take_over():
            torch.testing.assert_close(added(*call), expected)


def test_every_thread_compiles_under_the_new_tag():
    tags = []
    with jagforge_ops.take_over():
        thread = threading.Thread(target=lambda: tags.append(torch.compiler.config.cache_key_tag))
        thread.start()
        thread.join()
    assert "take_over" in tags[0]
    assert "take_over" not in torch.compiler.config.cache_key_tag


def test_caches_warmed_without_it_are_not_reused(tmp_path):
    script = """
        import torch, fbgemm_gpu, jagforge_ops

        @torch.compile(fullgraph=True)
        def pad(values, offsets):
            return torch.ops.fbgemm.jagged_to_padded_dense(values, [offsets], [2])

        def served_by_us():
            call = (torch.rand(3, 2), torch.tensor([0, 1, 3]))
            pad(*call)
            with torch.profiler.profile() as profile:
                pad(*call)
            return any(event.name.startswith("jagforge::") for event in profile.events())

        assert not served_by_us()
        with jagforge_ops.take_over():
            assert served_by_us()
        assert not served_by_us()
    """
    assert_ran(run_script(script, TORCHINDUCTOR_CACHE_DIR=tmp_path))
