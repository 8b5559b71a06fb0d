"""A quick run of every op under AddressSanitizer and UBSan. `build.py fuzz` is the long one."""

import shutil

import pytest

from devtools import ROOT, SOURCE
from support import SPEC, assert_ran, cli


@pytest.mark.parametrize("backend", ["cpu", "cuda-emulated"])
def test_every_op(backend):
    output = assert_ran(
        cli("test", SOURCE, "--sanitize", "--backends", backend, "--calls", 10, "--quick")
    )
    assert output.count(": ok, ") == len(SPEC.ops)


def test_a_read_past_the_end_that_changes_no_result_is_caught(tmp_path):
    folder = shutil.copytree(ROOT / "examples", tmp_path / "ops")
    header = folder / "sort_runs/cpu.h"
    overread = "if (values.length) *(volatile Id*)(run + values.length); std::sort("
    header.write_text(header.read_text().replace("std::sort(", overread))
    done = cli("test", folder / "sort_bags.yaml", "--sanitize", "--backends", "cpu")
    assert done.returncode == 1
    assert "heap-buffer-overflow" in done.stdout
