"""Runs jobs one after another, each on two new processes: `python sharded_jobs.py FOLDER JOB...`.

The ranks are forked, so TorchRec is imported once. What each returns is saved in FOLDER.
"""

import contextlib
import importlib.util
import io
import multiprocessing
import os
import runpy
import signal
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import jagforge_ops
import sharded_cases as cases
from devtools import ROOT
from jagforge import extension
from jagforge_tables import EmbeddingTables, Optimizer
from sharded_cases import RANKS, SAVED_AT, STEPS

if not importlib.util.find_spec("fbgemm_gpu"):
    jagforge_ops.take_over()

from sharded_torchrec import Run, refused

FOLDER = Path(sys.argv[1])
ALL, BEFORE, AFTER = range(STEPS), range(SAVED_AT), range(SAVED_AT, STEPS)
ADAM = cases.Case("mixed", "adam")


def reports(runs):
    return {str(run.case): run.report() for run in runs}


def whole():
    return reports(Run(case).train(ALL) for case in cases.WITHOUT_FBGEMM)


def killed():
    runs = [Run(case).train(BEFORE).save(FOLDER / "ours") for case in cases.RESUMED]
    runs[cases.RESUMED.index(ADAM)].save(FOLDER / "no_step", with_step=False)
    for run in runs:
        run.train(AFTER[:1])
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def resumed():
    return reports(Run(case).load(FOLDER / "ours").train(AFTER) for case in cases.RESUMED)


def resumed_without_step():
    return reports([Run(ADAM).load(FOLDER / "no_step", step=SAVED_AT).train(AFTER)])


def resumed_from_stock():
    return reports(Run(case).load(FOLDER / "stock").train(AFTER) for case in cases.EXCHANGED)


def stock():
    for case in cases.EXCHANGED:
        Run(case).train(BEFORE).save(FOLDER / "stock")
    runs = [Run(case).load(FOLDER / "ours").train(AFTER) for case in cases.EXCHANGED]
    return reports(runs + [Run(case).train(ALL) for case in (*cases.HASHED, cases.VARIABLE)])


def on_its_tables():
    jagforge_ops.take_over()
    return reports(Run(case).train(ALL) for case in (*cases.ON_ITS_TABLES, *cases.HASHED))


def in_its_place():
    jagforge_ops.take_over(tables=True)
    return reports(Run(case).train(ALL) for case in cases.IN_ITS_PLACE)


def example():
    """What it prints in a whole run, and after a death in which two checkpoints were cut short."""

    def printed():
        sys.argv[1:] = ["--checkpoint", str(FOLDER / "example")]
        with (
            mock.patch.multiple(
                dist, init_process_group=mock.Mock(), destroy_process_group=mock.Mock()
            ),
            contextlib.redirect_stdout(io.StringIO()) as output,
        ):
            runpy.run_path(str(ROOT / "examples/torchrec_dlrm.py"), run_name="__main__")
        return output.getvalue()

    first = printed()
    if dist.get_rank() == 0:
        for step in (30, 40):
            (FOLDER / "example" / f"{step:09}" / ".metadata").unlink()
    dist.barrier()
    return first, printed()


JOBS = {
    job.__name__: job
    for job in (
        *(whole, killed, resumed, resumed_without_step, resumed_from_stock, refused, example),
        *(stock, on_its_tables, in_its_place),
    )
}


def run_rank(job, rank):
    torch.set_num_threads(1)
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(len(RANKS))}
    store = f"file://{FOLDER}/{job}.store"
    dist.init_process_group("gloo", store, timedelta(hours=1), len(RANKS), rank)
    torch.save(JOBS[job](), FOLDER / f"{job}{rank}.pt")
    dist.barrier()


def main():
    # As in conftest.py, so that both find the same libraries in the cache. The ranks inherit them.
    extension.cached_package = partial(extension.cached_package, any_processor=False)
    for name in ("sgd", "rowwise_adagrad", "adam"):
        EmbeddingTables([(1, 1)], optimizer=Optimizer(name), device="meta")
    fork = multiprocessing.get_context("fork")
    for job in sys.argv[2:]:
        ranks = [fork.Process(target=run_rank, args=(job, rank)) for rank in RANKS]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()  # if one fails, the other's next collective does
        codes = {rank.exitcode for rank in ranks}
        assert codes == {-signal.SIGKILL if job == "killed" else 0}, (job, codes)


if __name__ == "__main__":
    main()
