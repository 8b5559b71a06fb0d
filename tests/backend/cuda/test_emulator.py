"""The emulator must catch planted faults, in small kernels and in the patterns' own."""

import ctypes
from pathlib import Path

import pytest

from jagforge import emulator
from jagforge.compile import cache, recipes
from jagforge.paths import TEMPLATES
from support import SOURCE, run_script

REPORTS = {
    "barrier": "a data race in shared memory",
    "warp barrier": "a data race in global memory",
    "readers": "a data race in global memory",
    "atomic": "after a read by another block|after a write by another block",
    "mapped atomic": "an atomic on mapped host memory",
    "bound": "a write of 4 bytes out of bounds",
    "shared bound": "a write of 1 bytes out of bounds",
    "host memory": "or in host memory",
    "input": "a write to an input",
    "device memory": "a write of device memory by the host",
    "skipped barrier": "1 of 64 threads never reach the barrier at faulty_kernels.cu",
    "split barrier": "threads that must meet wait at both",
    "skipped vote": "1 of 32 threads never reach the warp call",
    "alignment": "a misaligned write of 16 bytes",
    "empty grid": "a launch with an empty grid",
    "threads": "a launch with too many threads",
    "blocks": "a launch with too many blocks",
    "shared size": "too much shared memory",
    "parameters": "too many parameter bytes",
}


@pytest.fixture(scope="module")
def attempt():
    paths = (Path(__file__).with_name("faulty_kernels.cu"), TEMPLATES / "cuda" / "platform.cuh")
    files = {f"cuda/{path.name}": path.read_bytes() for path in paths}
    runtime = cache.library(recipes.emulator())
    ctypes.CDLL(str(runtime))
    function = ctypes.CDLL(
        str(cache.library(recipes.as_emulated("faulty", files, runtime)))
    ).attempt
    function.restype = ctypes.c_char_p

    def run(name, faulty=False, seed=0):
        memory = (ctypes.c_uint32 * 256)()
        with emulator.settings(seed=seed):
            return function(name.encode(), faulty, memory).decode(), list(memory)

    return run


@pytest.mark.parametrize("name", REPORTS)
def test_a_fault_is_reported_in_any_order_and_its_absence_is_not(attempt, name):
    for seed in range(5):
        report = attempt(name, True, seed)[0]
        assert any(words in report for words in REPORTS[name].split("|")), report
        assert attempt(name, False, seed)[0] == ""


def test_fresh_memory_is_poisoned(attempt):
    assert attempt("poison") == ("", [0xA5A5A5A5] * 256)


def test_the_seed_decides_the_order_of_blocks_and_threads(attempt):
    orders = [tuple(attempt("order", seed=seed)[1][1:129]) for seed in (0, 1, 2, 3, 4, 5, 0)]
    assert all(sorted(order) == list(range(128)) for order in orders)
    assert orders[0] == orders[-1]
    assert len(set(orders)) == 6
    assert {order[0] // 64 for order in orders} == {0, 1}


# The op that shows it, the file, what is replaced there and by what, and what the failure says.
MUTATIONS = {
    "a dropped barrier": (
        "lengths_range",
        "relay.cuh",
        "value;\n    __syncthreads();",
        "value;",
        "a data race in shared memory",
    ),
    "a doubled stride, which only several blocks reach": (
        "populate_bucketized_permute",
        "relay.cuh",
        "int(threadIdx.x) < block_ ?",
        "int(threadIdx.x) < block_ && threadIdx.x % 2 == 0 ?",
        "FAILED in a large grid",
    ),
    "a bound off by one": (
        "group_index_select_dim0",
        "row_gather.cuh",
        "item >= job.items",
        "item > job.items",
        "FAILED in example 1",
    ),
    "a plain add": (
        "populate_bucketized_permute",
        "partition.cuh",
        "atomicAdd(reinterpret_cast<Atomic*>(counts.data) + index, Atomic(count));",
        "reinterpret_cast<Atomic*>(counts.data)[index] += count;",
        "a data race in global memory",
    ),
    "a missing tail": (
        "permute_1D_sparse_data",
        "segment_copy.cu",
        "ceil_div(bytes, packed ? 16 : word)",
        "bytes / (packed ? 16 : word)",
        "\nnew_",
    ),
    "a copy that ignores an earlier failure": (
        "permute_1D_sparse_data",
        "segment_copy.cu",
        "settlement.run(faults);\n    return;",
        "settlement.run(faults);",
        "the emulator found",
    ),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_the_test_command_catches_a_fault_in_a_pattern(name):
    op, file, old, new, words = MUTATIONS[name]
    assert (TEMPLATES / "cuda" / file).read_text().count(old) == 1
    script = f"""
        from jagforge.compile import recipes

        def with_fault(package, device, read=recipes.kernel_files):
            files = read(package, device)
            files["cuda/{file}"] = files["cuda/{file}"].replace({old.encode()}, {new.encode()})
            return files

        recipes.kernel_files = with_fault
        from pathlib import Path
        from jagforge.testing.settings import Effort
        from jagforge.testing.suite import failing_backends

        source, effort = Path({str(SOURCE)!r}), Effort(seed=0, calls=40)
        raise SystemExit(len(failing_backends(source, [{op!r}], ["cuda-emulated"], effort)))
    """
    done = run_script(script)
    assert done.returncode == 1 and words in done.stdout, done.stdout[-3000:]
    assert "Traceback" not in done.stdout
