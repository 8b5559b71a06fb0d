"""Each wrapper of a PTX instruction by itself. One source runs on the emulator and on a GPU."""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch

from jagforge.compile import cache, recipes, toolchain
from jagforge.paths import TEMPLATES
from support import DEVICE, EMULATED, lacking, optional_module

pytestmark = pytest.mark.cuda

HEADERS = (
    "cuda/platform.cuh",
    "cuda/products/instructions.cuh",
    "include/base.h",
    "include/floats.h",
)
SOURCE = Path(__file__).with_name("instructions.cu")
INF, NAN = float("inf"), float("nan")

each_format = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
each_load = pytest.mark.parametrize(
    ("count", "transposed"), [(count, way) for count in (1, 2, 4) for way in (False, True)]
)


def nvcc(output, *options):
    found = toolchain.nvcc() or lacking("nvcc")
    folders = f"-I{TEMPLATES}", f"-L{toolchain.cuda_home(found)}/lib"  # a wheel has no lib64
    command = [found, *recipes.NVCC_FLAGS, *folders, *options]
    if compiler := toolchain.nvcc_host_compiler():
        command += ["-ccbin", compiler]
    subprocess.run([*command, SOURCE, "-o", output], check=True)
    return output


def build(folder):
    if EMULATED:
        files = {name: (TEMPLATES / name).read_bytes() for name in HEADERS}
        files[f"cuda/{SOURCE.name}"] = SOURCE.read_bytes()
        runtime = cache.library(recipes.emulator())
        ctypes.CDLL(str(runtime))
        return cache.library(recipes.as_emulated("instructions", files, runtime))
    major, minor = torch.cuda.get_device_capability()
    if major < 8:
        pytest.skip("this GPU is older than sm_80")
    return nvcc(
        folder / "instructions.so", f"-arch=sm_{major}{minor}", "-shared", "-Xcompiler=-fPIC"
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    function = ctypes.CDLL(str(build(tmp_path_factory.mktemp("instructions")))).run
    function.restype = ctypes.c_char_p
    function.argtypes = [ctypes.c_char_p, ctypes.c_int, *[ctypes.c_void_p, ctypes.c_size_t] * 2]

    def launch(name, operands, words, dtype):
        """Each operand has a row for each thread, and so has the result, of so many words."""
        given = torch.cat([part.contiguous().view(torch.int32) for part in operands], 1).to(DEVICE)
        out = torch.empty(len(given), words, dtype=torch.int32, device=DEVICE)
        memory = (given.data_ptr(), given.numel(), out.data_ptr(), out.numel())
        assert function(name.encode(), len(given), *memory).decode() == ""
        return out.cpu().view(dtype)

    return launch


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def in_lanes(matrix):
    """Its 8 by 8 parts, down and then across. Lane 4 * r + p has pair p of row r of each."""
    parts = (part for columns in matrix.split(8, 1) for part in columns.split(8))
    return torch.cat([part.reshape(32, 2) for part in parts], 1)


def multiply(run, a, b, sums):
    return run(f"multiply {name_of(a.dtype)}", (a, b, sums), 4, torch.float32)


def product(run, a, b, sums):
    """sums + a @ b.T, for 16 rows of `a` and 8 of `b`."""
    found = multiply(run, *map(in_lanes, (a, b, sums)))
    return torch.cat([half.reshape(8, 8) for half in found.split(2, 1)])


def small_integers(dtype):
    """Factors and sums with which nothing rounds."""
    a, b, sums = (torch.randint(-99, 100, size) for size in ((16, 16), (8, 16), (16, 8)))
    return a.to(dtype), b.to(dtype), sums.float(), (sums + a @ b.T).float()


@each_format
def test_a_product_of_small_integers_is_exact(run, dtype):
    *operands, expected = small_integers(dtype)
    assert_equal(product(run, *operands), expected)


@each_format
def test_a_product_is_summed_in_float32(run, dtype):
    a, b, sums = torch.randn(16, 16).to(dtype), torch.randn(8, 16).to(dtype), torch.randn(16, 8)
    a[1, 2], a[3, 4], a[5], sums[5] = INF, NAN, a[5] * 2**-20, 0  # subnormal in float16
    expected = sums + (a.double()[:, None] * b.double()).sum(2)
    scale = torch.where(torch.arange(16) == 5, 2**20, 1)[:, None]
    found = product(run, a, b, sums).double()
    torch.testing.assert_close(found * scale, expected * scale, rtol=0, atol=1e-4, equal_nan=True)


@each_format
def test_swapping_the_factors_changes_no_bit(run, dtype):
    a, b = (torch.randn(2, 16, 16) * torch.randn(2, 16, 16).mul(2).exp2()).to(dtype)
    sums = torch.randn(16, 16)
    one = product(run, a, b[:8], sums[:, :8])[:8]
    assert_equal(product(run, b, a[:8], sums.T[:, :8])[:8].T, one)


def load(run, count, transposed, rows, named):
    name = f"load {count}{' transposed' * transposed}"
    return run(name, (rows, named.int()[:, None]), count, torch.int16)


@each_load
def test_each_warp_loads_the_rows_that_its_lanes_name(run, count, transposed):
    rows, named = torch.randint(-(2**15), 2**15, (128, 8), dtype=torch.int16), torch.randperm(128)
    matrices = rows[named].view(4, 4, 8, 8)[:, :count]
    expected = [in_lanes(warp.flatten(0, 1)) for warp in (matrices.mT if transposed else matrices)]
    assert_equal(load(run, count, transposed, rows, named), torch.cat(expected))


def offsets(layout, values, step=1):
    """A layout of CuTe's as a table, by lane and value."""
    return torch.tensor(
        [[layout(lane, v * step) // step for v in range(values)] for lane in range(32)]
    )


@each_format
def test_a_product_has_the_layouts_of_cute(run, dtype):
    kind = "F16" if dtype == torch.float16 else "BF16"
    atoms = optional_module("tensor_layouts.atoms_nv")
    atom = getattr(atoms, f"SM80_16x8x16_F32{kind}{kind}F32_TN")
    layouts = (atom.a_layout, atom.b_layout, atom.c_layout, atom.c_layout)
    *operands, expected = (
        matrix.T.flatten()[offsets(layout, matrix.numel() // 32)]  # its matrices are column-major
        for matrix, layout in zip(small_integers(dtype), layouts, strict=True)
    )
    assert_equal(multiply(run, *operands), expected)


@each_load
def test_a_load_has_the_layouts_of_cute(run, count, transposed):
    name = f"SM75_U16x{2 * count}_LDSM_T" if transposed else f"SM75_U32x{count}_LDSM_N"
    atom = getattr(optional_module("tensor_layouts.atoms_nv"), name)
    rows = offsets(atom.src_layout_bits, 8, step=16).short()
    expected = offsets(atom.dst_layout_bits, 2 * count, step=16).short()
    assert_equal(load(run, count, transposed, rows, torch.arange(32)), expected)


def test_copies_land_by_groups_at_the_end_of_the_largest_shared_memory(run):
    rows = torch.randint(2, 2**31, (2, 128, 4), dtype=torch.int32)
    found = run("copy", [rows.view(128, 8)], 8, torch.int32).view_as(rows)
    rows[1, ::3] = 0
    assert_equal(found, rows.flip(1))


@each_format
def test_a_pair_is_rounded_to_nearest_even_with_its_first_in_the_low_bits(run, dtype):
    ties = [1 + odd * torch.finfo(dtype).eps / 2 for odd in (1, 3)]
    edges = torch.tensor([*ties, INF, -INF, NAN, 0, 65519, 65520, 3.4e38, 2**-25, 3e-8, 1e-40])
    pairs = torch.cat([edges, torch.randn(244) * torch.randn(244).mul(8).exp2()]).view(128, 2)
    assert_equal(run(f"pack {name_of(dtype)}", [pairs], 1, dtype), pairs.to(dtype))


@each_format
def test_zero_times_a_factor_leaves_no_bit_unless_that_is_not_finite(run, dtype):
    edges = torch.tensor([0, -0.0, -1, 1e-40, torch.finfo(dtype).min, INF, -INF, NAN])
    factors = torch.cartesian_prod(edges, edges).to(dtype)
    sums = torch.zeros_like(factors)
    sums[1] = NAN
    found = run(f"zero times {name_of(dtype)}", [sums, factors], 1, dtype)
    assert_equal(found.view(torch.int16) != 0, sums.isnan() | ~factors.isfinite())


@pytest.mark.parametrize(
    ("name", "edges"),
    [
        ("exp2", {0: 1, -INF: 0, INF: INF, NAN: NAN, 129: INF, -130: 0, 1e-40: 1}),
        ("reciprocal", {1: 1, 0: INF, INF: 0, NAN: NAN, 1e-38: INF, -1e-38: -INF, 3e38: 0}),
    ],
)
def test_a_quick_function_is_close_and_flushes_subnormals(run, name, edges):
    x = torch.cat([torch.tensor([*edges]), torch.randn(100) * 10])
    found = run(name, [x[:, None]], 1, torch.float32)[:, 0]
    assert_equal(found[: len(edges)], torch.tensor([*edges.values()]))
    expected = getattr(torch, name)(x.double())[len(edges) :]
    torch.testing.assert_close(found[len(edges) :].double(), expected, rtol=2**-21, atol=0)


def test_the_greater_of_two_keeps_a_nan(run):
    a, b = torch.randn(2, 32, 1)
    a[3], b[7], a[9] = torch.nan, torch.nan, -torch.inf
    found = run("greater", [a, b], 1, torch.float32)
    torch.testing.assert_close(found, torch.maximum(a, b), rtol=0, atol=0, equal_nan=True)


def test_a_fused_product_rounds_once(run):
    a, b = torch.randn(2, 32, 1)
    lost = a.double() * b.double() - a * b
    assert_equal(run("fma", [a, b, -(a * b)], 1, torch.float32), lost.float())


def test_an_atomic_or_keeps_each_bit(run):
    bits = torch.tensor([[1 << thread % 11 * 2] for thread in range(128)], dtype=torch.int32)
    assert run("or", [bits], 1, torch.int32)[0] == 0x155555


@pytest.mark.emulated
def test_nvcc_compiles_the_wrappers_also_for_a_device_that_lacks_them(tmp_path):
    targets = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in (75, 80, 90, 100)]
    assert nvcc(tmp_path / "instructions.fatbin", "-fatbin", *targets).stat().st_size
