"""Rows of parts, slices and `round_randomly`: beside plain PyTorch, through the passes, refused."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import jagforge
from every_pass import assert_holds_after_every_pass
from jagforge.check import read_spec
from jagforge.diagnostics import UserError
from jagforge.passes import lowered
from jagforge.reference import interpret
from jagforge_tables import kernels
from support import DEVICE, OnDevice, t

FILE = Path(__file__).with_name("pieces.yaml")
SPECS = [*map(read_spec, (FILE, kernels.LOOKUPS, kernels.OPTIMIZERS))]
INTERPRETED = {*SPECS[0].ops, *SPECS[1].ops, "rowwise_adagrad", "lamb"}


@pytest.fixture(scope="module")
def package():
    return jagforge.load(FILE)


@pytest.mark.parametrize(
    ("which", "name"),
    [(n, op) for n, spec in enumerate(SPECS) for op in spec.ops if op in INTERPRETED],
)
def test_after_every_pass(which, name):
    spec = SPECS[which]
    assert_holds_after_every_pass(replace(spec, namespace=f"pieces{which}"), name)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("width", "hop"), [(16, 8), (16, 3), (7, 8), (300, 4)])
def test_slices_at_any_alignment(package, dtype, width, hop):
    signal, taps = torch.randn(400).to(dtype), torch.randn(width).to(dtype)
    found = OnDevice(package).windows(signal, taps, hop)
    assert torch.equal(found, signal.unfold(0, width, hop) * taps)


@pytest.mark.kernels
@pytest.mark.parametrize("across", [False, True])
@pytest.mark.parametrize("widths", [[8, 0, 72, 4], [3, 130, 1]])
def test_parts_end_to_end_and_side_by_side(package, widths, across):
    def joined(parts, side_by_side):
        return (
            torch.cat(parts, 1).flatten() if side_by_side else torch.cat([*map(torch.ravel, parts)])
        )

    parts = [torch.randn(5, width) for width in widths]
    out, tops = OnDevice(package).normalized(joined(parts, across), 5, widths, across)
    torch.testing.assert_close(
        out, joined([x - x.mean(1, keepdim=True) for x in parts], not across)
    )
    assert torch.equal(
        tops, torch.cat([x[:, 0] if x.numel() else torch.full((5,), 5) for x in parts])
    )


@pytest.mark.kernels
def test_an_update_of_parts_sees_the_old_values_and_fails_whole(package):
    def overwrite(tables, ids):
        with package.checked():
            package.overwrite(x, counts, tables.to(DEVICE), ids.to(DEVICE), [2, 1, 3], [4, 0, 9])

    x, counts = torch.randn(35, device=DEVICE), torch.zeros(6, dtype=torch.int32, device=DEVICE)
    a, b = x[:8].view(2, 4).clone(), x[8:].view(3, 9).clone()
    a, b[[0, 2]] = a + a[0] + a.sum(1, True), (b + b[0] + b.sum(1, True))[[0, 2]]
    overwrite(t(2, 0, 1, 0, 2), t(0, 0, 0, 1, 2))
    for tables, ids, words in (
        (t(0, 2, 2), t(0, 1, 1), "two iterations update the row at element 17 of x"),
        (t(0, 0), t(0, 2), r"ids\[1\] is 2, but part 0 of x has 2 rows"),
    ):
        with pytest.raises(RuntimeError, match=words):
            overwrite(tables, ids)
    torch.testing.assert_close(x, torch.cat([a.flatten(), b.flatten()]))
    assert counts.tolist() == [1, 1, 1, 1, 0, 1]


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_value_goes_up_as_often_as_it_is_near_the_next(package, dtype):
    x = torch.randn(50, 37) * 10.0 ** torch.randint(-9, 4, (50, 1))
    x[0, :6] = torch.tensor([0, 1, -2, torch.inf, -torch.inf, torch.nan])
    rows, numbers = OnDevice(package).rounded(x, torch.ones(1, dtype=dtype), key := t(5))
    near, end = x.to(dtype), torch.full_like(x, torch.inf, dtype=dtype)
    below = torch.where(near > x, near.nextafter(-end), near)
    above = below.nextafter(end).double()
    drawn = jagforge.uniform(key, torch.arange(50)[:, None], torch.arange(37))
    expected = torch.where(drawn < (x - below.double()) / (above - below), above, below).float()
    torch.testing.assert_close(rows, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(numbers.float(), expected[:, 0])


def test_a_place_that_the_key_determines_needs_no_second_sort():
    steps = lowered(SPECS[2].ops["adam"]).steps
    assert [step.sink.schedule for step in steps].count("distinct") == 1
    assert not any(level.name == "once_" for step in steps for level in step.levels)


OP = """
format: 1
namespace: mistaken
ops:
  op:
    args:
      x: {type: Tensor, dtype: float32, parts: t in T, shape: [B, "widths[t]"]}
      v: {type: Tensor, dtype: float32, shape: [N]}
      ids: {type: Tensor, dtype: int64, shape: [B]}
      widths: {type: "SymInt[]", shape: [T], holds: at least 0}
    returns:
      out: {like: x, parts: t in T, shape: [B, "widths[t]"]}
    steps: [STEP]
"""


def written(value, place="out[t][b]", key="write", loops="[t in T, b in B]"):
    return f'map: {{for: {loops}, {key}: {{"{place}": "{value}"}}}}'


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (written("x[t]"), "name a part and its row"),
        (written("x[t][b, 0, 0]"), "a part of 'x' takes 2 index(es)"),
        (written("x[0][b]"), "this is a row of width widths[0]"),
        (written("sum(sum(x[u][b] for u in T))"), "changes with 'u'"),
        (written("v[b : 4]"), "write v[b : b + width]"),
        (written("1.0", "out[b : b + 2]"), "a slice can only be read"),
        (written("sum(v[b : b + ids[b]])"), "cannot tell how wide this slice is"),
        (written("1.0", "out[b]"), "state a place, such as out[t][i]"),
        (written("1.0", key="add"), "nothing can be added"),
        (written("1.0", loops="[t in T, b in B // 2]"), "'b' must run over B"),
        (written("x[t][b]", "kept[t, b]"), "would differ in width"),
        (written("round_randomly(x[t][b], ids, b)"), "a required tensor of floats"),
        (written("x[t][b]") + "]\n    backward: [derived", "no gradient can be derived"),
        (
            'scan: {for: [t in T, b in B], state: {h: 0.0}, next: {h: "h + sum(x[t][b])"}, '
            'write: {"out[t][b]": h}}',
            "a scan cannot use a slice",
        ),
    ],
)
def test_a_mistake_is_named(write, step, words):
    with pytest.raises(UserError, match=re.escape(words)):
        read_spec(write(OP.replace("STEP", step).replace("[derived]", "derived")))


@pytest.mark.parametrize(
    ("row", "total"),
    [("v[:2]", 3), ("v[1:3]", 6), ("v[b * B : (b + 1) * B]", 12), ("v[b + B - B : b + B]", 6)],
)
def test_a_slice_may_state_its_ends_in_any_way(write, row, total):
    op = read_spec(write(OP.replace("STEP", written(f"sum({row})")))).ops["op"]
    call = {"x": torch.ones(2), "v": 2.0 ** torch.arange(4), "ids": t(0, 0), "widths": [1]}
    assert interpret(op, call)[0][1] == total


def test_an_update_of_every_row_takes_no_scratch(write):
    step = written("0.0", "x[t][b]", "update", '[t in T, "b in rows[t]"]')
    text = OP.replace("STEP", step).replace("shape: [B, ", 'mutable: true, shape: ["rows[t]", ', 1)
    text = re.sub(
        r"    returns:\n.*", '      rows: {type: "SymInt[]", shape: [T], holds: at least 0}', text
    )
    assert not read_spec(write(text)).warnings


@pytest.mark.kernels
@pytest.mark.parametrize("width", [16, 20, 40, 50, 100, 200])
def test_a_short_sum_is_taken_from_each_column_once(package, width):
    x, ids, grads = torch.randn(9, width), t(3, 1, 3, 8), torch.randn(4, width)
    expected = x.index_add(0, ids, grads, alpha=-1)
    x = x.to(DEVICE)
    package.descend(x, ids.to(DEVICE), grads.to(DEVICE))
    torch.testing.assert_close(x.cpu(), expected)
