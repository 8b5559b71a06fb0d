"""After an op is edited, no gradient comes from the other version of it."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import jagforge
from jagforge.generate import generate
from support import assert_ran, run_script

PRODUCT = """\
format: 1
namespace: NAMESPACE
ops:
  mul:
    args:
      x: {type: Tensor, dtype: float32, shape: [N]}
      y: {type: Tensor, like: x}
    returns: {out: {like: x}}
    steps:
      - map: {for: i in N, write: {out: "x[i] * y[i]"}}
    backward: {x: "mul(grad.out, y)", y: none}
"""


def test_a_package_that_is_generated_again_reuses_no_compiled_graph(write, tmp_path):
    script = """
        import torch, stale_ops
        torch.compiler.config.cache_key_tag = "the program's own"
        x = torch.tensor([2.0], requires_grad=True)
        torch.compile(stale_ops.mul, fullgraph=True)(x, torch.tensor([5.0])).backward()
        print(x.grad.item(), torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
    """
    right, printed = PRODUCT.replace("NAMESPACE", "stale"), []
    for text in (right.replace("out, y)", "out, x)"), right, right):
        generate(write(text), tmp_path)
        done = run_script(script, cwd=tmp_path, TORCHINDUCTOR_CACHE_DIR=tmp_path / "inductor")
        printed.append(assert_ran(done).splitlines()[-1])
    assert printed == ["2.0 0", "5.0 0", "5.0 1"]


def test_a_backward_refuses_an_op_that_was_edited_after_its_forward(write):
    text = (
        PRODUCT.replace("NAMESPACE", "reloaded").split("    backward")[0] + "    backward: derived"
    )
    mul = jagforge.load(write(text)).mul
    x, y = torch.tensor([2.0], requires_grad=True), torch.tensor([5.0])
    ways = [
        mul,
        torch.compile(mul, backend="aot_eager", fullgraph=True),
        lambda *args: checkpoint(mul, *args, use_reentrant=True),
        lambda *args: checkpoint(mul, *args, use_reentrant=False),
    ]
    earlier, unrelated = (
        [way(x, y) for way in ways],
        checkpoint(torch.mul, x, y, use_reentrant=True),
    )
    jagforge.load(write(text.replace("x[i] * y[i]", "3 * x[i] * y[i]")))
    for result in earlier:
        with pytest.raises(RuntimeError, match="edited and loaded again after the forward pass"):
            result.backward()
    for result, expected in [(unrelated, 5), *((way(x, y), 15) for way in ways)]:
        x.grad = None
        result.backward()
        assert x.grad.item() == expected
