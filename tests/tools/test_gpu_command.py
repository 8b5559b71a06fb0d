"""`python build.py gpu`, as far as it can be tried without a GPU."""

import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks.gpu.measures import GOALS
from devtools import ROOT, gpu
from devtools.stages import DEADLINE, Report, Round, Stage, run_rounds
from installs import with_only
from jagforge.testing.compare import Relocated, moved
from support import HANG, assert_ran, assert_same, run_python, run_script

BARE_MACHINE = ("torch", "pytest", "jinja2", "pyyaml", "ninja", "setuptools")


def test_the_whole_run_is_rehearsed_on_a_bare_machine(tmp_path):
    bare = with_only(BARE_MACHINE)
    script = (
        "from importlib.util import find_spec as f; print(f('xdist'), f('jsonschema'), f('pip'))"
    )
    assert assert_ran(run_script(script, **bare)).split() == ["None"] * 3
    options = ("--rehearse", "--minutes", HANG / 60, "--out", tmp_path)
    printed = assert_ran(run_python("build.py", "gpu", *options, **bare))
    report = (tmp_path / "report.md").read_text()
    stages = ("build", "smoke", "benchmark", "tests", "peers", "profile", "memcheck")
    places = [report.index(f"| {stage} ") for stage in stages]
    assert places == sorted(places)
    for text in (printed, report):
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
        for name, goal in GOALS.items():
            own, *peers, kernel = (row for row in rows if row[:1] == [name])
            assert float(own[1]) > 0 and float(kernel[1]) > 0
            assert sorted(row[1] for row in peers) == sorted(
                {p.name for p in goal.peers} - {"FBGEMM"}
            )
            for _, who, _, their_time, *_, note in peers:
                if who == "varlen_attn" or (who.startswith("Flex") and goal.mode == "train"):
                    assert note.startswith("NotImplementedError")  # on the CPU
                else:
                    assert their_time, f"{name}, {who}: {note}"
        assert "| permute_1D_sparse_data |" in text


def test_the_plan_for_a_gpu_fits_eight_files_and_names_tests_that_exist(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    rounds = gpu.plan(rehearsal=False)
    stages = [stage for each in rounds for stage in each.stages]
    assert len({stage.log or "report.md" for stage in stages}) <= 8
    assert set(gpu.SANITIZERS) <= {stage.name for stage in rounds[6].stages}
    for word in {word for stage in stages for word in stage.command if word.startswith("tests/")}:
        file, _, test = word.partition("::")
        assert f"def {test}" in (ROOT / file).read_text()


def shell(name, command, log=None):
    return Stage(name, ("sh", "-c", command), log)


def outcomes_of(rounds, seconds, folder):
    """The clock stands still, however busy the machine is. A stage that makes the file `late` moves
    it on by two seconds."""
    report = Report(folder, "# Heading", [stage for each in rounds for stage in each.stages])
    clock = SimpleNamespace(
        monotonic=lambda: 2 if (folder / "late").exists() else 0, sleep=time.sleep
    )
    with mock.patch("devtools.stages.time", clock):
        run_rounds(rounds, seconds, report)
    return {name: result.outcome for name, result in report.results.items()}


def test_a_stage_that_fails_hangs_or_is_missing_does_not_stop_the_rest(tmp_path):
    worker = tmp_path / "worker"
    hang = f"sleep 999 & echo $! >{worker}; printf 'a row'; touch {tmp_path}/late; wait"
    rounds = [
        Round([shell("fails", "echo why; exit 3", "fails.log"), Stage("missing", ("/absent",))]),
        Round([shell("hangs", hang)], 0.01),
        Round([shell("works", "true")]),
    ]
    expected = {"fails": "FAILED", "missing": "FAILED", "hangs": "out of time", "works": "passed"}
    assert outcomes_of(rounds, 100, tmp_path) == expected
    assert (tmp_path / "fails.log").read_text() == "why\n"
    assert "## hangs\n\na row\n" in (tmp_path / "report.md").read_text()
    command = Path(f"/proc/{int(worker.read_text())}/cmdline")
    assert not command.exists() or not command.read_text()


def test_stages_run_side_by_side_and_are_saved_while_they_run(tmp_path):
    def until(words):
        return f"until grep -q '{words}' {tmp_path}/report.md; do sleep 0.02; done"

    both = [
        shell("a", f"echo first; {until('second')}"),
        shell("b", f"{until('first')}; echo second"),
    ]
    assert outcomes_of([Round(both)], 60, tmp_path) == {"a": "passed", "b": "passed"}


def test_the_deadline_ends_the_run_and_keeps_what_was_found(tmp_path):
    finding = "test_x.py::test_a ========= Invalid __global__ read of size 4 bytes"
    hang = f"echo {finding}; touch {tmp_path}/late; sleep 999"
    rounds = [Round([shell("a", hang, "a.log")]), Round([shell("b", ":")])]
    assert outcomes_of(rounds, 1, tmp_path) == {"a": "FAILED", "b": "not run"}
    assert finding in (tmp_path / "report.md").read_text()


def test_a_stage_is_told_when_its_share_of_the_time_ends(tmp_path):
    rounds = [Round([shell("a", f"echo ${DEADLINE}", "a.log")], 0.25), Round([shell("b", ":")])]
    outcomes_of(rounds, 100, tmp_path)
    assert float((tmp_path / "a.log").read_text()) == 25


def test_a_failed_test_is_printed_before_the_run_ends(write):
    path = write(
        "import os\ndef test_a(): assert 6 * 7 == 41\ndef test_b(): os._exit(9)", "test_x.py"
    )
    done = run_python(*gpu._PYTEST[1:], "--assert=plain", path, cwd=path.parent)
    assert done.returncode == 9
    assert "assert 6 * 7 == 41" in done.stdout


LAYOUTS = {
    "offset": lambda x: x.view(-1)[3:],
    "strided": lambda x: x[:, 1],
    "transposed": lambda x: x.t(),
    "expanded": lambda x: x[1, :1].expand(5),
    "negated": torch._neg_view,
    "conjugated": torch.conj,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_tensor_keeps_its_layout_and_gradient_on_another_device(name):
    def layout(x):
        return x.shape, x.stride(), x.storage_offset(), x.is_neg(), x.is_conj()

    tensor = LAYOUTS[name](torch.randn(4, 3, dtype=torch.complex64)).requires_grad_()
    assert layout(moved(tensor, "meta")) == layout(tensor)
    copy, upstream = Relocated.apply(tensor, "cpu"), torch.randn(tensor.shape) * 1j
    assert copy.data_ptr() != tensor.data_ptr()
    assert_same([copy, *torch.autograd.grad(copy, tensor, upstream)], [tensor, upstream])
