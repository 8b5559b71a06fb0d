"""The front end states what tensors hold, and leaves the steps that establish it to passes."""

from jagforge.diagnostics import Report
from jagforge.frontend.file import read_file
from jagforge.ir.graph import Holds, Lengths
from jagforge.ir.step import Step
from jagforge.ir.verifier import verify
from jagforge.nodes import load
from jagforge.passes import expanded

TEXT = """
format: 1
namespace: facts
ops:
  numbered:
    args:
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
      lengths: {type: Tensor, dtype: int64, shape: [B], holds: lengths within N}
      x: {type: Tensor, dtype: float32, shape: [N], holds: at least 0.5}
    returns:
      out: {dtype: int64, shape: [N]}
    steps:
      - segment_map: {for: [b in B, "i in N, lengths[b] at a time"], write: {out: b}}
"""


def test_each_statement_becomes_a_step_in_its_place(write):
    path, report = write(TEXT), Report()
    op = read_file(path, load(path, report), report, expand=lambda op: op).ops["numbered"]
    stated = [s for s in op.program if isinstance(s, Holds | Lengths | Step)]
    assert [type(s) for s in stated] == [Holds, Lengths, Holds, Lengths, Step]

    done = expanded(op)
    verify(done)
    for before, after in zip(op.program, done.program, strict=True):
        if isinstance(before, Holds | Lengths):
            assert isinstance(after, Step) and after.title == before.title
        else:
            assert after is before
