"""The emulator must catch planted faults, in small kernels and in the patterns' own."""

import ctypes
from pathlib import Path

import pytest

from jagforge import emulator
from jagforge.compile import cache, recipes
from jagforge.paths import TEMPLATES
from jagforge.testing.costs import cost_table
from support import SOURCE, run_script

IN_FLIGHT = "a read of the destination of a copy that has not been waited for"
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
    "missing commit": IN_FLIGHT,
    "missing wait": IN_FLIGHT,
    "short wait": IN_FLIGHT,
    "barrier before the wait": f"{IN_FLIGHT}|nothing orders a read after a write",
    "stage in use": f"{IN_FLIGHT}|nothing orders a write after a read",
    "missing last wait": "a thread that ends with a copy that has not been waited for",
    "no barrier after the wait": "shared memory: nothing orders a read after a write",
    "rows in use": "shared memory: nothing orders a write after a read",
    "own row": "shared memory: nothing orders a read after a write",
    "write in flight": "a write of the destination of a copy that has not been waited for",
    "changed source": "a data race in global memory",
    "source alignment": "a misaligned source of a copy",
    "source bound": "a copy whose source is out of bounds",
    "destination alignment": "a misaligned destination of a copy",
    "destination bound": "a copy whose destination is out of bounds",
    "row alignment": "a misaligned row of a matrix, from lane 9",
    "row bound": "a row of a matrix out of bounds",
    "global row": "not in shared memory, from lane 9",
    "skipped product": "1 of 32 threads never reach the warp call at faulty_kernels.cu",
    "split product": "threads that must meet wait at both faulty_kernels.cu",
    "dynamic bound": "a write of 1 bytes out of bounds",
    "dynamic start": "a write of 1 bytes out of bounds",
    "dynamic size": "too much shared memory (49153 bytes, and the kernel may have 49152)",
    "both sizes": "too much shared memory (16 bytes in variables, and room for 15)",
    "allowed size": "too much shared memory (100001 bytes, and the kernel may have 100000)",
    "largest size": "a request for too much shared memory",
}


@pytest.fixture(scope="module")
def attempt():
    files = {"cuda/faulty_kernels.cu": Path(__file__).with_name("faulty_kernels.cu").read_bytes()}
    for (
        name
    ) in "cuda/platform.cuh cuda/products/instructions.cuh include/base.h include/floats.h".split():
        files[name] = (TEMPLATES / name).read_bytes()
    runtime = cache.library(recipes.emulator())
    ctypes.CDLL(str(runtime))
    function = ctypes.CDLL(
        str(cache.library(recipes.as_emulated("faulty", files, runtime)))
    ).attempt
    function.restype = ctypes.c_char_p

    def run(name, faulty=False, seed=0, **settings):
        memory = (ctypes.c_uint32 * 256)()
        with emulator.settings(seed=seed, **settings):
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
    assert attempt("dynamic poison")[1][:2] == [0xFFFFFFFF] * 2


@pytest.mark.parametrize(
    ("settings", "described"),
    [
        ({}, [90, 227, 3, 3, 2, 1]),
        ({"small_device": True}, [90, 99, 3, 2, 1, 0]),
        ({"old_device": True}, [75, 64, 3, 1, 0, 0]),
    ],
)
def test_a_device_tells_its_architecture_and_its_shared_memory(attempt, settings, described):
    report, memory = attempt("device", **settings)
    assert (report, memory[:6]) == ("", described)


@pytest.mark.parametrize(
    ("name", "instruction"),
    [("split product", "mma.sync"), ("own row", "ldmatrix"), ("source bound", "cp.async")],
)
def test_an_old_device_lacks_the_instructions_of_tiles(attempt, name, instruction):
    assert f"{instruction} in a kernel for a device before" in attempt(name, old_device=True)[0]


def conflicts(cost):
    return cost.matrix_conflicts, cost.copy_conflicts, cost.shared_conflicts


def cost_of(attempt, name, faulty):
    reports = []
    (cost,) = emulator.costs(lambda: reports.append(attempt(name, faulty)[0]))
    assert reports == [""]
    return cost


# Without padding, a tile's 8 rows share their banks: in 6 matrices, and in 4 quarters of a warp.
# The others have two warps, whose requests go by wholes, halves or quarters.
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tile", (6 * 7, 4 * 7, 0)),
        ("column", (0, 0, 2 * 31)),
        ("broadcast", (0, 0, 2)),
        ("2 bytes", (0, 0, 2)),
        ("8 bytes", (0, 0, 2 * 2)),
        ("16 bytes", (0, 0, 2 * 4)),
    ],
)
def test_bank_conflicts_are_counted(attempt, name, expected):
    assert conflicts(cost_of(attempt, name, True)) == expected
    assert conflicts(cost_of(attempt, name, False)) == (0, 0, 0)


def test_products_and_the_reads_of_copies_are_counted(attempt):
    cost = cost_of(attempt, "tile", True)
    assert (cost.loads.lanes, cost.loads.requests, cost.loads.sectors) == (16, 1, 8)
    cells = cost_table([cost], 1).splitlines()[2].replace("|", " ").split()
    assert cells[-4:] == ["3", "42", "28", "0"]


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
    "a missing wait for a copy": (
        "jagged_dense_bmm",
        "products/tile.cuh",
        "if (block.count || !next.count) Format::wait_for_copies();",
        "",
        "not been waited for",
    ),
    "a missing barrier between the stages": (
        "jagged_dense_bmm",
        "products/tile.cuh",
        "__syncthreads();",
        "__syncwarp();",
        "the emulator found",
    ),
    "a swapped fragment": (
        "jagged_dense_bmm",
        "products/tensor_cores.cuh",
        "a, b[0], b[1]);",
        "a, b[1], b[0]);",
        "element(s) differ",
    ),
    "an unmasked tail": (
        "jagged_attention",
        "products/pairs.cuh",
        "!has_holes && keys == kKeys",
        "!has_holes",
        "FAILED in example 1",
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
        from jagforge.testing import suite
        from support import read_once

        suite.read_spec, failing_backends = read_once, suite.failing_backends
        source, effort = Path({str(SOURCE)!r}), Effort(seed=0, calls=40)
        raise SystemExit(len(failing_backends(source, [{op!r}], ["cuda-emulated"], effort)))
    """
    done = run_script(script)
    assert done.returncode == 1 and words in done.stdout, done.stdout[-3000:]
    assert "Traceback" not in done.stdout
