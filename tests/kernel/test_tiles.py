"""Tiles give what the scalar code does, whether or not their values fit 32 bits."""

from pathlib import Path

import pytest
import torch

from jagforge.backend import render
from jagforge.check import read_spec
from jagforge.extension import load_spec
from jagforge.testing.compare import Kernels, verdict

SPEC = read_spec(Path(__file__).with_name("tiles.yaml"))
COUNT = 4 * 600  # each of four tasks has a whole tile and a part of one
EDGE = (1 << 31) - 1


@pytest.fixture(scope="module")
def hold():
    kernels = Kernels(load_spec(SPEC))

    def to_the_interpreter(name, **call):
        op = SPEC.ops[name]
        kernels.hold_to(op, call, expected := verdict(op, call, 1 << 20))
        return expected

    return to_the_interpreter


def test_all_ops_have_tiles():
    files = render(SPEC)
    assert all("tile.choose(" in files[f"csrc/ops/{name}.h"] for name in SPEC.ops)


@pytest.mark.parametrize("by", [1, 7, 1000, EDGE, 1 << 40, -3, 0])
@pytest.mark.parametrize(
    "span", [(0, 9), (0, 1 << 20), (EDGE - 9, EDGE), (EDGE, EDGE + 9), (-9, 9)]
)
def test_arithmetic(hold, span, by):
    x, y = torch.randint(span[0], span[1] + 1, (COUNT,)), torch.randint(-2, 9, (COUNT,))
    assert isinstance(hold("arithmetic", x=x, y=y, by=by), list) == (by != 0)


def test_a_quotient_is_exact_next_to_each_multiple(hold):
    for by in (3, 49, 65_537, 46_341 * 23):
        x = (EDGE // by - torch.arange(COUNT // 2)).clamp(min=1) * by
        hold("arithmetic", x=torch.cat([x, x - 1]), y=torch.ones(COUNT).long(), by=by)


@pytest.mark.parametrize("edges", [1, 2, 9, 10, 65, 66, 3000])
@pytest.mark.parametrize("most", [50, 100_000, 1 << 33])
def test_lookups(hold, edges, most):
    table = torch.cat([torch.zeros(1).long(), torch.randint(most, (edges - 1,)).sort().values])
    keys = torch.randint(min(most, EDGE), (COUNT,))
    keys[::5] = table.clamp(max=EDGE)[torch.randint(edges, (COUNT // 5,))]
    assert isinstance(hold("lookups", keys=keys, edges=table, marked=torch.rand(30) < 0.5), list)


@pytest.mark.parametrize("at", [0, 511, 512, COUNT - 1])
def test_a_failure_in_a_tile_has_its_own_words(hold, at):
    keys = torch.ones(COUNT).long().index_fill(0, torch.tensor([at, COUNT - 1]), -4)
    refusal = hold("lookups", keys=keys, edges=torch.tensor([0]), marked=torch.ones(3).bool())
    assert f"keys[{at}] is -4" in str(refusal)


@pytest.mark.parametrize("rows", [1, 3, COUNT])
def test_a_tile_reads_all_of_a_matrix(hold, rows):
    ids = torch.randint(1000, (rows, COUNT // rows))
    assert isinstance(hold("matrix", ids=ids), list)
    ids[-1, -1] = -1
    assert "is -1" in str(hold("matrix", ids=ids))
