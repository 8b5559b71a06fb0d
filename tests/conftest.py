"""One process has one back end. test_backends.py runs the `kernels` tests again on the others."""

import atexit
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest

# Even a tiny input is then split over threads. This is read when the library loads.
os.environ.setdefault("JAGFORGE_CPU_GRAIN", "1")
# The tests run more threads than there are cores, where a thread that spins holds up the others.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# The workers and the runs on other back ends inherit one folder, which lasts for one run.
if "JAGFORGE_TEST_FOLDER" not in os.environ:
    _folder = tempfile.TemporaryDirectory(prefix="jagforge-tests-")
    atexit.register(_folder.cleanup)
    os.environ["JAGFORGE_TEST_FOLDER"] = _folder.name

import torch

import jagforge_ops
from devtools import ROOT
from devtools.cover import ALL_OPS
from jagforge import check, extension
from jagforge.testing import trials
from jagforge.testing.compare import Kernels
from jagforge.testing.sharing import sharing_in
from support import DEVICE, EMULATED, OnDevice, optional_module, read_once


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Most of collecting is the reading of the modules' op files. A test that has imported
    `read_spec` then reads afresh, but `jagforge.load` takes a checked-in file as it was read."""
    read_spec, collecting = check.read_spec, True
    check.read_spec = lambda path: read_once(path) if collecting else read_spec(path)
    try:
        return (yield)
    finally:
        collecting = False
        check.read_spec = lambda path: (read_once if path.is_relative_to(ROOT) else read_spec)(path)


@pytest.fixture(scope="session", autouse=not os.environ.get(ALL_OPS))
def only_for_this_processor():
    """A test's own ops are compiled for the instruction set that will run them."""
    whole = extension.cached_package

    def narrowed(spec, *, any_processor=True):
        return whole(spec, any_processor=any_processor and spec.package == jagforge_ops.__name__)

    with mock.patch.object(extension, "cached_package", narrowed):
        yield


def pytest_collection_modifyitems(config, items):
    absent = {"emulated": not EMULATED, "gpu": DEVICE == "cpu"}
    absent["cuda"] = all(absent.values())
    other = [i for i in items if any(i.get_closest_marker(m) for m in absent if absent[m])]
    items[:] = [item for item in items if item not in other]
    config.hook.pytest_deselected(items=other)
    if EMULATED:  # in step with the CPU's run, each would draw a sample before the other shares it
        items.reverse()


@pytest.fixture
def shared_work():
    """For tests of the shipped ops, whose calls are then interpreted once for all back ends."""
    with sharing_in(Path(os.environ["JAGFORGE_TEST_FOLDER"])):
        yield


@pytest.fixture
def shared_sample(shared_work):
    def draw(op, seed, scale, fixed=None, busy=False):
        return trials.shared_sample(op, seed, scale, fixed, busy)

    return draw


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=DEVICE == "cuda")
def shared_gpu(request):
    """A broken call may ask for tens of gigabytes of a card that all workers share. Refused those,
    it raises the failure of its check all the same."""
    limit = 2**31 / torch.cuda.get_device_properties(DEVICE).total_memory
    slow = request.node.get_closest_marker("slow")
    torch.cuda.set_per_process_memory_fraction(1.0 if slow else min(limit, 1.0))
    with jagforge_ops.checked():
        yield
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            if "PYTEST_XDIST_WORKER" in os.environ:
                os._exit(1)  # the context is lost for good, so a new worker takes the other tests
            raise


@pytest.fixture(scope="session")
def kernels():
    return Kernels(jagforge_ops, DEVICE)


@pytest.fixture(scope="session")
def ops():
    return OnDevice(jagforge_ops)


@pytest.fixture(scope="session")
def peer():
    optional_module("fbgemm_gpu")
    return torch.ops.fbgemm


@pytest.fixture
def write(tmp_path):
    def write_file(content, name="ops.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_file


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
