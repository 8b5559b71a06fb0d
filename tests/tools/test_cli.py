"""The commands, as a user runs them."""

import json
import os
import shutil
import subprocess

import pytest

from devtools import ROOT, SOURCE
from jagforge.check import read_spec
from jagforge.cli import main
from jagforge.reference.user_code import reference_of
from jagforge.testing.references import outcomes_of
from jagforge.testing.samples import sample
from jagforge.testing.trials import agree_with_reference, common_dtypes
from support import assert_ran, cli, cli_here, op_file

EXAMPLES = sorted(ROOT.glob("examples/*.yaml"))
LAST_K = (ROOT / "examples/last_k.yaml").read_text()


# Their kernels are of kinds that shipped ops have too, so CI only interprets them.
INTERPRETED = (
    "standardize_bags",
    "decayed_sum",
    "pair_products",
    "gate_by_context",
    "bag_experts",
    "layer_norm",
    "add_timed_embeddings",
    "gated_norm",
    "gru",
    "adagrad_step",
)
SLOW = (*INTERPRETED, "ftrl")  # tests/tables trains with that


@pytest.mark.parametrize("name", INTERPRETED)
def test_an_example_on_rows_is_what_its_reference_says(name):
    spec = read_spec(ROOT / f"examples/{name}.yaml")
    op = spec.ops[name]
    for seed in range(8):
        call, results = sample(op, seed, 12, common_dtypes(op), busy=seed > 1)
        agree_with_reference(op, call, results, outcomes_of(op, reference_of(spec, op), call))


@pytest.mark.parametrize(
    "path",
    [pytest.param(p, marks=pytest.mark.slow if p.stem in SLOW else ()) for p in EXAMPLES],
    ids=lambda path: path.stem,
)
def test_an_example_is_short_and_passes_on_both_back_ends(capfd, path):
    assert len(path.read_text().splitlines()) < 40
    output = assert_ran(cli_here(capfd, "test", path, "--calls", 20))
    assert f"cpu: {path.stem}: ok" in output
    assert f"cuda-emulated: {path.stem}: ok" in output


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("last_k", "new_ids: [11, 12, 30]", "new_ids: [11, 12, 31]", "the example states another"),
        ("last_k", "b + 1) - kept", "b + 1) - kept + N", "refuses all of"),
        ("last_k", "references.py:last_k", "wrong.py:first_k", "the op and its reference differ"),
        ("weighted_mean", "share[b] * 2 *", "share[b] * 3 *", "the backward does not match"),
        (
            "sort_bags",
            "std::sort(run, run + values.length);",
            "std::sort(run, run + values.length - (values.length > 3));",
            "sorted_ids is",
        ),
    ],
)
def test_a_fault_fails_the_test_command_and_its_seed_repeats_it(
    capfd, tmp_path, name, old, new, words
):
    folder = shutil.copytree(ROOT / "examples", tmp_path / "ops")
    shutil.copy(ROOT / "tests/frontend/mean_by_formula.yaml", folder / "weighted_mean.yaml")
    last_k = folder / "last_k.yaml"
    if words == "refuses all of":  # or else its example would find the fault
        last_k.write_text(
            LAST_K.split("    examples:")[0].replace("kept: min(lengths[b], k)", "kept: lengths[b]")
        )
    (folder / "wrong.py").write_text("def first_k(lengths, ids, k):\n    return lengths, ids\n")
    for path in (folder / f"{name}.yaml", folder / "sort_runs/cpu.h"):
        path.write_text(path.read_text().replace(old, new))
    options = ("--backends", "cpu", "--ops", name, "--calls", 12)
    done = cli_here(capfd, "test", folder / f"{name}.yaml", *options)
    assert done.returncode == 1
    assert words in done.stdout
    assert "example" in words or "refuses" in words or "=torch.tensor([" in done.stdout
    again = done.stdout.split("to run it again: jagforge ")[1].splitlines()[0].split()
    assert words in cli_here(capfd, *again).stdout


def bench_lines(*arguments):
    output = assert_ran(cli("bench", *arguments, "--seconds", 0))
    lines = (line.strip("|").split("|") for line in output.splitlines() if line.startswith("|"))
    headings, _, *rest = ([cell.strip() for cell in line] for line in lines)
    return [dict(zip(headings, cells, strict=True)) for cells in rest]


def test_bench_has_the_copy_and_the_reference_beside_the_op():
    path = ROOT / "examples/last_k.yaml"
    (line,) = bench_lines(path, "--set", "N=5000", "B=300", "--no-compile")
    assert (line.pop("Op"), line.pop("Sizes")) == ("last_k", "B=300 N=5000 k=8")
    assert [*line][-3:] == ["Of copy speed", "Reference ms", "Times reference"]
    assert all(float(cell.rstrip("%")) > 0 for cell in line.values())
    assert "no op has a size 'n'" in cli("bench", path, "--set", "n=1").stdout


def test_bench_times_a_row_op_with_its_backward_and_compiles_its_reference():
    lines = bench_lines(SOURCE, "--ops", "jagged_sum", "--set", "N=1000")
    assert [line["Op"] for line in lines] == ["jagged_sum", "jagged_sum, with backward"]
    assert {line["Sizes"] for line in lines} == {"N=1000 D=64 B=20"}
    assert all(float(line["Compiled ms"]) > 0 for line in lines)


def test_init_replaces_nothing(tmp_path, capsys):
    assert main(["init", str(tmp_path / "7 odd-name")]) == 0
    assert main(["check", str(tmp_path / "7 odd-name/ops.yaml")]) == 0
    (tmp_path / "reference.py").write_text("mine")
    assert main(["init", str(tmp_path)]) == 1
    assert "already there" in capsys.readouterr().err
    assert (tmp_path / "reference.py").read_text() == "mine"
    assert not (tmp_path / "ops.yaml").exists()


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_generating_is_deterministic(tmp_path):
    for seed in ("1", "2"):
        assert_ran(cli("generate", SOURCE, "-o", tmp_path / seed, PYTHONHASHSEED=seed))
    assert files_in(tmp_path / "1") == files_in(tmp_path / "2")


def test_generate_selects_ops_and_back_ends(tmp_path, capsys):
    command = ["generate", str(SOURCE), "-o", str(tmp_path), "--ops"]
    assert main([*command, "group_index_select_dim0", "--backends", "cpu"]) == 0
    assert sorted(path.name for path in tmp_path.glob("*/csrc/c*/*")) == [
        "_backward__group_index_select_dim0.cpp",
        "group_index_select_dim0.cpp",
    ]
    assert main([*command, "invert_permut"]) == 1
    assert "did you mean 'invert_permute'" in capsys.readouterr().err


def test_generate_touches_only_what_changed_and_only_what_it_wrote(write, tmp_path, capsys):
    other = op_file("kept", "x[i] * 7").split("ops:\n")[1].replace("step_up", "other")
    command, package = (
        ["generate", str(write(op_file("kept") + other))],
        tmp_path / "generated/kept_ops",
    )
    assert main(command) == 0
    mine = [package / "notes.txt", package / "csrc/cpu/my_copy.cpp", package / "csrc/cpu/other.bak"]
    for path in mine:
        shutil.copy(package / "csrc/cpu/other.cpp", path)
    for path in package.rglob("*"):
        os.utime(path, (0, 0))
    write(op_file("kept", "x[i] + 2") + other)
    assert main(command) == 0
    touched = {p.name for p in package.rglob("*.*") if p.stat().st_mtime}
    assert touched == {"step_up.h", "_compile_cache.py"}  # which holds the package's digest

    write(op_file("kept"))
    assert main(command) == 0
    assert not (package / "csrc/cpu/other.cpp").exists()
    assert all(path.exists() for path in mine)

    (package / "_fake.py").write_text("mine")
    before = files_in(package)
    write(op_file("kept", "x[i] + 3"))
    assert main(command) == 1
    assert "did not write" in capsys.readouterr().err
    assert files_in(package) == before


def test_build_leaves_commands_that_compile(capfd, tmp_path):
    done = cli_here(
        capfd, "build", ROOT / "examples/last_k.yaml", "-o", tmp_path, "--backends", "cpu"
    )
    assert "cpu: " in assert_ran(done)
    entries = json.loads((tmp_path / "compile_commands.json").read_text())
    entry = next(entry for entry in entries if entry["file"].endswith("cpu/last_k.cpp"))
    subprocess.run([*entry["arguments"], "-fsyntax-only"], cwd=entry["directory"], check=True)
    assert any(entry["file"].endswith("cuda/last_k.cu") for entry in entries)


def test_explain(capsys):
    assert main(["explain", str(SOURCE), "permute_1D_sparse_data", "--checks"]) == 0
    shown = capsys.readouterr().out
    assert "jagforge::permute_1D_sparse_data(Tensor permute, Tensor lengths" in shown
    assert "variants: 8 (inverse_permute in false/true, permute in int32/int64" in shown
    assert "the data: measure" in shown and "the data: copy" in shown
    assert "inverse: int64[P if inverse_permute else 0]" in shown
    assert "fails with: permute[_] is _, but lengths has _ segments" in shown
    assert "for M, unless the call gives it" in shown
