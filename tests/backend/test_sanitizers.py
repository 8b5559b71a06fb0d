"""A quick run of the covering ops under AddressSanitizer and UBSan.

`build.py fuzz` is the long one.
"""

import shutil

import pytest

from devtools import ROOT, SOURCE
from support import COVER, COVER_OWNERS, assert_ran, cli_here


@pytest.mark.parametrize("backend", ["cpu", "cuda-emulated"])
def test_every_kernel(capfd, backend):
    options = ("--sanitize", "--backends", backend, "--calls", 10, "--quick", "--ops", *COVER.ops)
    output = assert_ran(cli_here(capfd, "test", SOURCE, *options))
    assert output.count(": ok, ") == len(COVER_OWNERS)


def test_a_read_past_the_end_that_changes_no_result_is_caught(capfd, tmp_path):
    folder = shutil.copytree(ROOT / "examples", tmp_path / "ops")
    header = folder / "sort_runs/cpu.h"
    overread = "if (values.length) *(volatile Id*)(run + values.length); std::sort("
    header.write_text(header.read_text().replace("std::sort(", overread))
    done = cli_here(capfd, "test", folder / "sort_bags.yaml", "--sanitize", "--backends", "cpu")
    assert done.returncode == 1
    assert "heap-buffer-overflow" in done.stdout
