"""Whatever a file holds, it is accepted or gets a located message, and quickly."""

import cProfile
import pstats
import re
from random import Random

import pytest

import mutations
from jagforge import SpecError
from jagforge.backend import render
from jagforge.backend.variants import axes
from jagforge.check import read_spec
from jagforge.explain import explain
from jagforge.passes import lowered
from support import op_file, run_script


@pytest.mark.parametrize("first", [0, 400])
def test_damaged_files(write, first):
    seeds, accepted = list(mutations.seeds()), 0
    for seed in range(first, first + 400):
        random = Random(seed)
        text = mutations.mutant(random.choice(seeds), random).encode()
        try:
            spec = read_spec(write(mutations.garbled(text, random) if seed % 4 == 0 else text))
        except SpecError as error:
            assert re.match(r".*ops.yaml:\d+:\d+: \S", str(error)), seed
        else:
            assert render(spec) and all(explain(spec, op) for op in spec.ops.values())
            accepted += 1
    assert 10 < accepted < 200


def doubling_lets(count):
    lets = "".join(f"      v{k + 1}: v{k} + v{k}\n" for k in range(count))
    return op_file("t", f"v{count}").replace(
        "    steps:", f"    let:\n      v0: x[i]\n{lets}    steps:"
    )


PAST_A_LIMIT = {
    "larger than 8 MiB": lambda: "#" * (9 << 20),
    "nested more than 40 levels": lambda: "- " * 100_000,
    "expands to more than 1,000,000": lambda: (
        "a0: &a0 [x]\n" + "".join(f"a{k + 1}: &a{k + 1} [{f'*a{k}, ' * 9}]\n" for k in range(30))
    ),
    "2000 characters at most": lambda: op_file("t", "1" + " + 1" * 10_000),
    "nested too deeply|too many nested|too large": lambda: op_file(
        "t", "(" * 900 + "1" + ")" * 900
    ),
    "too large": lambda: doubling_lets(70),
    "too large|nested too deeply": lambda: op_file("t", "-" * 1900 + "x[i]"),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_past_a_limit_the_refusal_fits_a_cap_on_memory_and_time(write, limit):
    script = f"""
        import resource, sys
        resource.setrlimit(resource.RLIMIT_AS, (500 << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
        from jagforge.cli import main
        sys.exit(main(["check", "{write(PAST_A_LIMIT[limit]())}"]))
    """
    done = run_script(script)
    assert done.returncode == 1
    assert re.match(rf".*ops.yaml:\d+:\d+: .*({limit})", done.stdout), done.stdout[:500]
    assert len(done.stdout) < 2000


def test_a_step_has_at_most_16_variants(write):
    tensors = "".join(
        f"      t{k}: {{type: Tensor, dtype: [int8, int32], shape: [N]}}\n" for k in range(30)
    )
    text = op_file("t", " + ".join(f"t{k}[i]" for k in range(30)))
    op = lowered(
        read_spec(write(text.replace("    returns:", tensors + "    returns:"))).ops["step_up"]
    )
    assert [axis.choices for axis in axes(op, op.steps[0])] == [2] * 4


def test_the_work_of_generating_grows_with_the_file(write):
    heading, entry = op_file("many").split("ops:\n")

    def calls(count):
        numbers = range(count, 2 * count)  # no two files share an op, which caches would favour
        ops = (entry.replace("step_up", f"op{k}").replace("+ 1", f"+ {k}") for k in numbers)
        path, profile = write(f"{heading}ops:\n{''.join(ops)}"), cProfile.Profile()
        assert len(profile.runcall(lambda: render(read_spec(path)))) > 3 * count
        return pstats.Stats(profile).total_calls

    calls(1)  # compiles the templates
    assert calls(500) < 10.5 * calls(50)
