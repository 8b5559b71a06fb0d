"""jagforge.load(): a user's own file, in this process."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import jagforge
import jagforge_ops
from devtools import SOURCE
from jagforge.testing.samples import sample
from jagforge.testing.updates import with_copies
from support import SPEC, assert_same, op_file, t


def test_several_files_live_beside_our_own(write):
    up = jagforge.load(write(op_file("first"), "up.yaml"))
    down = jagforge.load(str(write(op_file("second", "x[i] - 1"), "down.yaml")))
    assert jagforge_ops.invert_permute(down.step_up(up.step_up(t(1, 2, 0)))).tolist() == [2, 0, 1]
    assert torch.ops.first.step_up(t(1)).tolist() == [2]
    assert jagforge.load(SOURCE) is jagforge_ops
    with pytest.raises(jagforge.UserError, match="has the namespace 'first'"):
        jagforge.load(write(op_file("first", "x[i]"), "other.yaml"))
    with pytest.raises(jagforge.UserError, match="already imported from other sources"):
        jagforge.load(write(op_file("jagforge")))


def test_a_loaded_function_goes_to_a_spawned_worker(write):
    step_up = jagforge.load(write(op_file("sent"))).step_up
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(step_up, t(1, 2)).result().tolist() == [2, 3]


@pytest.mark.parametrize("name", [op.name for op in SPEC.ops.values() if op.public])
def test_a_typed_function_can_be_scripted(name):
    function, call = getattr(jagforge_ops, name), sample(SPEC.ops[name], 1)[0]
    call.pop("key_", None)  # which the function draws
    found = []
    for each in (torch.jit.script(function), function):
        torch.manual_seed(0)
        own = with_copies(SPEC.ops[name], call)
        found.append([each(**own), *(own[arg.name] for arg in SPEC.ops[name].mutables)])
    assert_same(*found)


def test_an_edited_file_runs_the_new_code_or_says_why_not(write, monkeypatch):
    path = write(op_file("edited"))
    first = jagforge.load(path)
    assert jagforge.load(path) is first
    held = torch.ops.edited.step_up.default
    compiled = torch.compile(lambda x: first.step_up(x), backend="aot_eager", fullgraph=True)

    def results(module):
        return [f(t(5, 6)).tolist() for f in (module.step_up, first.step_up, held, compiled)]

    assert results(first) == [[6, 7]] * 4
    shorter = (
        op_file("edited", "x[i] * 10")
        .replace("in N", "in N - 1")
        .replace("like: x", "like: x, shape: [N - 1]")
    )
    added = op_file("edited", "-x[i]").split("ops:\n")[1].replace("step_up", "negate")
    second = jagforge.load(write(shorter + added))
    assert results(second) == [[50]] * 4
    assert second.step_up(t(5, 6).to("meta")).shape == (1,)
    assert second.negate(t(5)).tolist() == [-5]
    assert results(jagforge.load(write(op_file("edited") + added))) == [[6, 7]] * 4
    assert results(jagforge.load(write(shorter + added))) == [[50]] * 4

    with pytest.raises(jagforge.UserError, match=r"negate.* is gone.*Restart Python"):
        jagforge.load(write(shorter))
    with pytest.raises(jagforge.UserError, match=r"is now step_up\(Tensor x, int k\)"):
        jagforge.load(
            write(shorter.replace("    returns:", "      k: {type: int}\n    returns:") + added)
        )
    with pytest.raises(jagforge.SpecError):
        jagforge.load(write(op_file("edited", "z")))

    # Had it CUDA kernels too, an edit that builds only for the CPU would leave those as they were.
    monkeypatch.setattr(jagforge.load(write(shorter + added)), "_libraries", ["a library"] * 3)
    with pytest.raises(jagforge.UserError, match="its CUDA kernels were not built"):
        jagforge.load(write(op_file("edited") + added))
