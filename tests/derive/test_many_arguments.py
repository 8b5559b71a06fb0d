"""torch aborts on an op with over 64 arguments, and a backward op has more than its forward."""

import pytest
import torch
import yaml

import jagforge
from jagforge.check import read_spec


def summing(count, steps=1):
    """Each step reads every argument, and so gives it a share of its own."""
    names = [f"x{n}" for n in range(count)]
    value = " + ".join(f"{n + 1} * {name}[i]" for n, name in enumerate(names))
    results = [f"y{n}" for n in range(steps)]
    op = {
        "args": {name: {"type": "Tensor", "dtype": "float64", "shape": ["N"]} for name in names},
        "returns": {name: {"like": "x0"} for name in results},
        "steps": [{"map": {"for": "i in N", "write": {name: value}}} for name in results],
        "backward": "derived",
    }
    return {"format": 1, "namespace": f"many{count}", "ops": {"f": op}}


def text_of(file):
    return yaml.safe_dump(file, sort_keys=False)


def test_each_of_many_arguments_gets_its_gradient(write):
    f = jagforge.load(write(text_of(summing(33, steps=2)))).f
    xs = [torch.ones(2, dtype=torch.float64, requires_grad=n % 5 > 0) for n in range(33)]
    sum(f(*xs)).sum().backward()
    expected = [[2.0 * (n + 1)] * 2 if n % 5 else None for n in range(33)]
    assert [x.grad if x.grad is None else x.grad.tolist() for x in xs] == expected


def test_residuals_give_way_before_the_limit(write):
    def spec(count):
        file = summing(1)
        op = file["ops"]["f"]
        op["args"] |= {f"n{n}": {"type": "int"} for n in range(count)}
        op["steps"] = [
            {"map": {"for": "i in N", "write": {"t": "exp(x0[i])"}}},
            {"map": {"for": "i in N", "write": {"y0": "t[i] * t[i]"}}},
        ]
        return read_spec(write(text_of(file)))

    for count, keeps in ((61, True), (62, False)):
        ops = spec(count).ops
        assert (len(ops["_backward__f"].args), "_keep__f" in ops) == (64, keeps)


@pytest.mark.parametrize(
    ("count", "words"),
    [(63, "its backward would take 65 arguments"), (65, "torch allows an op 64 arguments")],
)
def test_past_the_limit_the_message_is_located(write, count, words):
    with pytest.raises(jagforge.SpecError, match=rf"ops\.yaml:\d+:\d+: {words}"):
        read_spec(write(text_of(summing(count))))
