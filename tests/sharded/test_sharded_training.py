"""Unedited TorchRec on two gloo ranks, held to plain PyTorch. Three launches run all the cases."""

import fcntl
import os
import re
from pathlib import Path

import pytest
import torch

import sharded_cases as cases
import sharded_plainly
from installs import with_only
from sharded_cases import RANKS, SAVED_AT, STEPS, Case
from support import assert_ran, optional_module, run_python

# TorchRec asks for `fbgemm-gpu`, which is not the name of the build that is installed.
WITHOUT_FBGEMM = ["torchrec", "torch", "numpy", "jinja2", "pyyaml", "ninja", "setuptools"]
FOLDER = Path(os.environ["JAGFORGE_TEST_FOLDER"], "sharded")
LAUNCHES = [
    (False, ["whole", "killed", "resumed", "resumed_without_step", "refused"]),
    (True, ["stock", "on_its_tables", "in_its_place"]),
    (False, ["resumed_from_stock", "example"]),
]


def each(chosen):
    return pytest.mark.parametrize("case", chosen, ids=str)


@pytest.fixture(scope="module")
def reports():
    """By job and case, each rank's report. One worker launches, and the others read."""
    optional_module("torchrec")
    FOLDER.mkdir(exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for has_fbgemm, jobs in LAUNCHES:
            if not (FOLDER / f"{jobs[-1]}0.pt").exists():
                settings = {} if has_fbgemm else with_only(WITHOUT_FBGEMM)
                script = Path(__file__).with_name("sharded_jobs.py")
                assert_ran(run_python(script, FOLDER, *jobs, **settings))
    jobs = [job for _, jobs in LAUNCHES for job in jobs if job != "killed"]
    saved = {job: [torch.load(FOLDER / f"{job}{rank}.pt") for rank in RANKS] for job in jobs}
    return lambda job, case=None: [own[str(case)] if case else own for own in saved[job]]


def losses(ranks):
    return torch.tensor([rank["losses"] for rank in ranks])


def trained(ranks):
    """Whole tensors, from the ranks' pieces. What both ranks hold must agree."""
    whole = {}
    for key, (shape, pieces) in (item for rank in ranks for item in rank["trained"].items()):
        for corner, piece in pieces:
            place = tuple(
                slice(at, at + size) for at, size in zip(corner, piece.shape, strict=True)
            )
            part = whole.setdefault(key, torch.full(shape, torch.nan))[place]
            assert part.isnan().all() or part.equal(piece)
            part.copy_(piece)
    return whole


def plainly(case, ranks):
    owners = [{} for _ in range(STEPS)]
    if case.collisions:
        for step, own in enumerate(owners):
            for name in cases.WIDTHS:
                own[name] = torch.cat([rank["owners"][step][name] for rank in ranks])
    return sharded_plainly.train(case, ranks[0]["cuts"], owners)


def assert_as_plain_pytorch(case, ranks, first_step=0):
    expected_losses, expected, _ = plainly(case, ranks)
    found = trained(ranks)
    if case.optimizer == "adam":
        for name in ranks[0]["cuts"]:
            assert found.pop(f"{name}.earlier_steps").unique().tolist() == [STEPS]
    # A 16-bit collective rounds numbers of about 1, once in each direction.
    slack = {"FP32": 1e-5, "FP16": 2**-10, "BF16": 2**-7}[case.wire]
    torch.testing.assert_close(found, expected, atol=slack, rtol=0)
    wanted = torch.tensor(expected_losses)[:, first_step:]
    torch.testing.assert_close(losses(ranks), wanted, atol=slack, rtol=0)


@each(cases.WITHOUT_FBGEMM)
def test_without_fbgemm_it_trains_as_plain_pytorch(reports, case):
    ranks = reports("whole", case)
    assert [rank["makers"] for rank in ranks] == [["jagforge_tables"]] * 2
    assert_as_plain_pytorch(case, ranks)


def test_the_cases_do_what_they_are_named_for(reports):
    exact = losses(reports("whole", Case("mixed")))
    for wire in ("FP16", "BF16"):
        assert (losses(reports("whole", Case("mixed", wire=wire))) != exact).any()
    [case] = [case for case in cases.WITHOUT_FBGEMM if case.collisions]
    assert all(table.evictions for table in plainly(case, reports("whole", case))[2].values())
    cuts = reports("whole", Case("planner", "rowwise_adagrad"))[0]["cuts"]
    assert cuts["topic"] == [0, 4, 8, 12]  # so a rank has two shards of one table


@pytest.mark.parametrize(
    ("job", "case"),
    [
        *(("resumed", case) for case in cases.RESUMED),
        ("resumed_without_step", Case("mixed", "adam")),
    ],
    ids=str,
)
def test_a_killed_run_resumes_to_the_same_bits(reports, job, case):
    unbroken, resumed = reports("whole", case), reports(job, case)
    assert losses(resumed).equal(losses(unbroken)[:, SAVED_AT:])
    torch.testing.assert_close(trained(resumed), trained(unbroken), atol=0, rtol=0)


def test_what_only_fbgemm_has_is_refused_by_name(reports):
    told = reports("refused")[0]
    assert "do not support caches" in told["cache"]
    assert "do not support tables on SSD" in told["ssd"]
    assert "do not support INT8 as the precision of a collective" in told["8-bit collective"]
    assert "Quantized" in told["quantized"] and "FBGEMM is not installed" in told["quantized"]


@each(cases.EXCHANGED)
@pytest.mark.parametrize(
    ("job", "maker"), [("stock", "fbgemm_gpu"), ("resumed_from_stock", "jagforge_tables")]
)
def test_each_library_resumes_from_the_others_checkpoint(reports, job, maker, case):
    assert reports(job, case)[0]["makers"] == [maker]
    assert_as_plain_pytorch(case, reports(job, case), SAVED_AT)


@each(cases.ON_ITS_TABLES)
def test_an_installed_fbgemm_keeps_its_tables(reports, case):
    assert reports("on_its_tables", case)[0]["makers"] == ["fbgemm_gpu"]
    assert_as_plain_pytorch(case, reports("on_its_tables", case))


def test_stock_fbgemm_loses_the_gradient_of_a_variable_batch_of_sequences(reports):
    ours, theirs = (trained(reports(job, cases.VARIABLE)) for job in ("on_its_tables", "stock"))
    assert (ours["viewed.weight"] - theirs["viewed.weight"]).abs().max() > 1e-3


@each(cases.HASHED)
def test_hashed_tables_train_as_with_stock_fbgemm(reports, case):
    ours, theirs = reports("on_its_tables", case), reports("stock", case)
    torch.testing.assert_close(trained(ours), trained(theirs), atol=1e-5, rtol=0)
    torch.testing.assert_close(losses(ours), losses(theirs))
    shards = [piece for rank in ours for piece in rank["trained"]["bought.weight"][1]]
    assert [row for (row, _), _ in shards] == [0, {2: 11, 11: 12}[case.buckets]]
    for (row, _), shard in shards:
        assert not shard.allclose(cases.initial_table("bought")[row : row + len(shard)])


@each(cases.IN_ITS_PLACE)
def test_our_tables_take_the_place_of_its_own_when_asked(reports, case):
    assert reports("in_its_place", case)[0]["makers"] == ["jagforge_tables"]
    assert_as_plain_pytorch(case, reports("in_its_place", case))


def test_the_example_learns_without_fbgemm_and_resumes(reports):
    whole, resumed = (
        [float(loss) for loss in re.findall(r"step \d+: loss ([\d.]+)", printed)]
        for printed in reports("example")[0]
    )
    assert len(whole) == 4 and whole[-1] < whole[0] / 2
    assert resumed == whole[2:]
