"""What the rehearsal of the GPU's benchmark never meets: wrong results, crashes, the deadline."""

import multiprocessing
import os
import signal
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu import measures, product_peers, tables, worker
from benchmarks.gpu.agreement import Disagreement, require_agreement
from benchmarks.gpu.goal import Goal, Peer
from devtools.stages import DEADLINE
from jagforge.diagnostics import UserError
from support import HANG, t

INVERT = Goal("invert", "invert_permute", "forward", lambda: (t(1, 2, 0),), torch.argsort)


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(measures, "REHEARSAL", True)
    monkeypatch.setattr(measures, "DEVICE", "cpu")
    peers = [Peer("right", lambda _: torch.argsort), Peer("wrong", lambda _: torch.clone)]
    monkeypatch.setitem(measures.GOALS, "right", replace(INVERT, peers=peers))
    monkeypatch.setitem(measures.GOALS, "wrong", replace(INVERT, plain=torch.clone))
    assert [set(found) for found in measures.own_times("right", 0)] == [{"jagforge"}, set()]
    assert set(list(measures.peer_times("right", 0, 0))[-1]) == {"jagforge", "peer"}
    with pytest.raises(Disagreement, match="jagforge and PyTorch disagree in 3 places"):
        next(measures.own_times("wrong", 0))
    with pytest.raises(Disagreement, match="the peer and jagforge disagree"):
        next(measures.peer_times("right", 1, 0))


def causal_attention(q, k, v):
    hidden = torch.ones(len(q), len(q), dtype=torch.bool).triu(1)
    return (q @ k.T / 8).masked_fill(hidden, -torch.inf).softmax(1) @ v


def test_rounded_scores_agree_but_one_wrong_row_does_not():
    narrow = torch.randn(3, 1024, 64, dtype=torch.bfloat16)
    found, expected = causal_attention(*narrow), causal_attention(*narrow.float())
    require_agreement("they", found, expected, exact=False)
    last = torch.arange(1024)[:, None] == 1023
    for wrong in (found.masked_fill(last, 0), found.masked_fill(last, torch.nan), found * 1.03):
        with pytest.raises(Disagreement):
            require_agreement("they", wrong, expected, exact=False)


@pytest.mark.parametrize("lengths", [[1], [128, 384], [300, 1, 0, 90, 530], [127, 2, 127, 600]])
def test_the_document_mask_is_the_one_that_torch_would_make(lengths):
    from torch.nn.attention.flex_attention import create_block_mask

    bags = torch.repeat_interleave(t(*lengths))
    rows, ours = len(bags), product_peers.document_mask(t(0, *lengths).cumsum(0))

    def sees(_bag, _head, query, key):
        return (bags[query] == bags[key]) & (key <= query)

    theirs = create_block_mask(sees, 1, 1, rows, rows, "cpu")
    for part in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        torch.testing.assert_close(getattr(ours, part), getattr(theirs, part))
    pairs = (0, 0, torch.arange(rows)[:, None], torch.arange(rows))
    assert torch.equal(ours.mask_mod(*pairs), sees(*pairs))


def scripted(name, *_):
    """A measure that does in each step what a word of its workload's name says."""
    for word in name.split():
        if word == "crashes":
            os._exit(1)
        if word == "raises":
            raise ValueError("no | good\nat all")
        if word == "hangs":
            signal.pause()
        yield {"jagforge": 1e-3, "peer": 3e-3, "copy": 0.5e-3, "flops": 2e11}


@pytest.fixture
def rows_of(monkeypatch, capsys):
    """Prints a table of scripted workloads. Only a step that hangs is ever out of time."""
    quick, result = multiprocessing.get_context("fork"), worker.Worker.result
    send, hanging = worker.Worker._send, set()

    def noting_a_hang(self, request):
        if callable(request) and request.args[0] == "hangs":
            hanging.add(self)
        send(self, request)

    def impatient(self, deadline):
        patience = 0 if self in hanging else HANG
        hanging.discard(self)
        return result(self, time.monotonic() + patience)

    monkeypatch.setattr(worker.Worker, "_send", noting_a_hang)
    monkeypatch.setattr(worker.Worker, "result", impatient)
    monkeypatch.setattr(worker, "multiprocessing", SimpleNamespace(get_context=lambda _: quick))
    monkeypatch.setattr(tables, "own_times", scripted)
    monkeypatch.setattr(tables, "peer_times", scripted)
    monkeypatch.setattr(tables, "_side_by_side", lambda: 3)
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")

    def rows():
        lines = capsys.readouterr().out.strip().splitlines()[2:]
        return [" ".join(line.split()) for line in lines]

    return rows


SCRIPTS = ["crashes", "hangs", "raises", "works raises", "works works"]


def test_a_workload_that_fails_costs_no_other_its_time(rows_of):
    with pytest.raises(UserError, match="4 of 5 workloads failed"):
        tables.own_table([replace(INVERT, name=name, of_copy=0.7) for name in SCRIPTS], 0)
    times = "1000.0 | | 500.0 | 50% | 200.0 | missed: 70% of a copy"
    assert rows_of() == [
        "| crashes | | | | | | FAILED: its process died |",
        "| hangs | | | | | | FAILED: out of time |",
        "| raises | | | | | | FAILED: ValueError: no / good |",
        f"| works raises | {times}; FAILED in the replay: ValueError: no / good |",
        f"| works works | {times} |",
    ]


def test_a_peer_that_fails_is_a_blank_with_its_reason(rows_of):
    goals = [replace(INVERT, name=name, peers=[Peer("P", print, 2)]) for name in SCRIPTS]
    assert tables.peer_table(goals, 0).startswith("1 of 5 peers")
    assert rows_of() == [
        "| crashes | P | | | | | | its process died |",
        "| hangs | P | | | | | | out of time |",
        "| raises | P | | | | | | ValueError: no / good |",
        "| works raises | P | | | | | | ValueError: no / good |",
        "| works works | P | 1000.0 | 3000.0 | 200.0 | 66.7 | 3.00 | met: 2 times |",
    ]


def test_past_the_deadline_no_peer_is_started_and_each_is_listed(rows_of, monkeypatch):
    monkeypatch.setenv(DEADLINE, str(time.monotonic()))
    peers = [Peer("slow", print, compiles=True), Peer("quick", print)]
    tables.peer_table([replace(INVERT, name="works works", peers=peers)], 0)
    assert rows_of() == [
        f"| works works | {who} | | | | | | out of time |" for who in ("quick", "slow")
    ]
