"""The generator: its published values, its statistics, and the kernels' bits."""

from pathlib import Path

import pytest
import torch

import jagforge
from jagforge.ir.draws import philox
from support import OnDevice, t

ROWS, COLUMNS = torch.arange(1024)[:, None], torch.arange(1024)


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ((0, 0), 0, (0x257A3673, 0xCD26BE2A)),
        ((0xFFFFFFFF, 0xFFFFFFFF), 0xFFFFFFFF, (0xAB302C4D, 0x3DC9D239)),
        ((0x243F6A88, 0x85A308D3), 0x13198A2E, (0xBEDBBE6B, 0xE4C770B3)),
    ],
)
def test_the_known_answers_of_philox2x32_7(counter, key, expected):
    """As D. E. Shaw Research publishes them with Random123."""
    assert philox(*counter, key) == expected
    assert tuple(map(int, philox(*t(*counter, key)))) == expected


@pytest.mark.parametrize("key", [0, 1, -(1 << 63)])
def test_neighbours_are_uniform_and_independent(key):
    """Pairs of numbers fall evenly into 32 by 32 cells. The limits are five standard deviations."""
    numbers = jagforge.uniform(t(key), ROWS, COLUMNS)
    others = [
        jagforge.uniform(t(key), ROWS + 1024, COLUMNS),
        jagforge.uniform(t(key), ROWS, COLUMNS + 1024),
        jagforge.uniform(t(key), 0, ROWS, COLUMNS),
        jagforge.uniform(t(key + 1), ROWS, COLUMNS),
    ]
    halves = [(numbers[::2], numbers[1::2]), (numbers[:, ::2], numbers[:, 1::2])]
    assert numbers.min() >= 0 and numbers.max() < 1
    for first, second in [*halves, *((numbers, other) for other in others)]:
        counts = ((32 * first).long() * 32 + (32 * second).long()).flatten().bincount()
        chi_squared = float((counts - first.numel() / 1024).square().sum() / (first.numel() / 1024))
        assert abs(chi_squared - 1023) < 5 * (2 * 1023) ** 0.5


@pytest.mark.kernels
@pytest.mark.parametrize("p", [0.0, 0.1, 1.0])
@pytest.mark.parametrize(("key", "first"), [(0, 0), (-1, (1 << 63) - 1), ((1 << 32) - 9, -3)])
def test_the_kernels_draw_those_bits(key, first, p):
    op = OnDevice(jagforge.load(Path(__file__).with_name("draws.yaml"))).drawn
    numbers, dropped = op(torch.ones(50, 77), first, p, t(key))
    assert torch.equal(numbers, jagforge.uniform(t(key), first, ROWS[:50], COLUMNS[:77]))
    torch.testing.assert_close(dropped, (numbers >= p) / (1 - p or 1))


@pytest.mark.kernels
def test_a_nan_that_is_dropped_stays_as_in_torch():
    op = OnDevice(jagforge.load(Path(__file__).with_name("draws.yaml"))).drawn
    assert op(torch.full((9, 40), torch.nan), 0, 0.5)[1].isnan().all()


@pytest.mark.kernels
@pytest.mark.parametrize("p", [-0.1, 1.5, float("nan")])
def test_a_probability_out_of_range_is_refused(ops, p):
    q = torch.ones(2, 1, 4)
    with pytest.raises(RuntimeError, match="the probability dropout_p must be from 0 to 1"):
        ops.jagged_attention(q, q, q, t(0, 2), dropout_p=p)
