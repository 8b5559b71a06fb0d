"""jagforge.load(): a user's own file, in this process."""

import pytest
import torch

import jagforge
import jagforge_ops
from devtools import SOURCE
from support import op_file, t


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


def test_an_edited_file_runs_the_new_code_or_says_why_not(write):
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
