"""Random well-typed expressions mean the same in C++, fake functions, interpreter and Python."""

import json
import os
from random import Random

import pytest
import torch

import jagforge
from jagforge.check import read_spec
from jagforge.reference import Refusal, interpret
from jagforge.testing.compare import Kernels, moved, verdict
from support import DEVICE, op_file

pytestmark = pytest.mark.kernels

LOW, HIGH = -(1 << 63), (1 << 63) - 1
VALUES = [
    0,
    1,
    -1,
    2,
    3,
    -7,
    100,
    1 << 31,
    -(1 << 31),
    1 << 32,
    1 << 62,
    HIGH,
    HIGH - 1,
    LOW,
    LOW + 1,
]
SEED = int(os.environ.get("JAGFORGE_TEST_SEED", "0"))
OPS, CASES = 6, 16

FORMS = {
    "I": """({I}+{I}) ({I}-{I}) ({I}*{I}) ({I}//{I}) ({I}%{I}) (-{I}) min({I},{I}) max({I},{I})
        ({I}~if~{B}~else~{I}) ({I}//{C}) ({I}%{C}) (max({I},0)//max({I},0)) wrap({I}*{I})
        wrap({I}-{I}) unsigned({I}) (unsigned({I})%unsigned(b)) muldiv({I},{I},{I})
        abs({I})""",
    "B": """({I}<{I}) ({I}=={I}) ({I}>={C}) ({I}!={I}) (0<={I}<{I}) (not~{B}) ({B}~and~{B})
        ({B}~or~{B}) overflows({I}+{I}) overflows({I}*{I}) ({F}<{F})""",
    "F": "float({I}) ({F}+{F}) ({F}*{F}) ({F}/{F}) ({F}-{I}) min({F},{F})",
}
ONLY_IN_STEPS = " ({I}&{I}) ({I}|{I}) ({I}^{I}) ({I}>>{I}) ({I}>>3) int({F}) int(sqrt({F}))"


def expression(random, kind, depth, leaves):
    if kind == "C" or depth == 0:
        constants = [str(random.choice(VALUES[:8])).join("()")]
        choices = {"I": leaves * 2 + constants, "B": ["(a < 3)"], "F": ["0.5", "float(a)"]}
        return random.choice(choices.get(kind, constants))
    forms = FORMS[kind] + ONLY_IN_STEPS * (kind == "I" and "i" in leaves)
    head, *rest = random.choice(forms.split()).replace("~", " ").split("{")
    return head + "".join(
        expression(random, p[0], random.randrange(depth), leaves) + p[2:] for p in rest
    )


def entry(random):
    """`which` chooses an expression. With `show` it runs on the host, into a message."""
    in_kernel = [expression(random, "I", 4, ["a", "b", "x[i]", "n[i]", "i"]) for _ in range(CASES)]
    on_host = [expression(random, "I", 4, ["a", "b", "N"]) for _ in range(CASES)]
    scalar = {"type": "SymInt"}
    cases = [{"when": f"which == {k}", "value": text} for k, text in enumerate(in_kernel)]
    return (
        in_kernel,
        on_host,
        {
            "args": {
                "x": {"type": "Tensor", "dtype": "int64", "shape": ["N"]},
                "n": {"type": "Tensor", "dtype": ["uint8", "int32"], "shape": ["N"]},
                **{"a": scalar, "b": scalar, "which": scalar, "show": {"type": "bool"}},
            },
            "returns": {"y": {"like": "x"}},
            "require": {
                f"not show or which != {k}": f"value {{{text}}}" for k, text in enumerate(on_host)
            },
            "steps": [
                {"map": {"for": "i in N", "cases": [*cases, {"value": 0}], "write": {"y": "value"}}}
            ],
        },
    )


def in_python(text, **names):
    """None if the expression needs a function that Python lacks."""
    own = any(
        word in text for word in ("wrap", "unsigned", "overflows", "muldiv", "float", "0.5", "sqrt")
    )
    return None if own else eval(text, {}, names)


def test_random_expressions(write):
    drawn = {f"op{k}": entry(Random(f"{SEED} {k}")) for k in range(OPS)}
    ops = {name: found[2] for name, found in drawn.items()}
    path = write(json.dumps({"format": 1, "namespace": "drawn", "ops": ops}))
    kernels, random, values = Kernels(jagforge.load(path), DEVICE), Random(SEED), 0
    for op in read_spec(path).ops.values():
        in_kernel, on_host, _ = drawn[op.name]
        for turn in range(CASES * 20):
            a, b, x = (random.choice(VALUES[: 7 if turn % 3 else None]) for _ in range(3))
            n = torch.tensor([random.choice([0, 5, 200, -9])]).to(
                random.choice([torch.uint8, torch.int32])
            )
            which = turn % CASES
            call = {"x": torch.tensor([x]), "n": n, "a": a, "b": b, "which": which, "show": False}
            expected = verdict(op, call)
            kernels.hold_to(op, moved(call, DEVICE), expected)
            if not isinstance(expected, Refusal):
                values += 1
                plain = in_python(in_kernel[which], a=a, b=b, x=[x], n=n.tolist(), i=0)
                assert plain in (None, int(expected[0])), in_kernel[which]

            call["show"] = True
            shown = str(verdict(op, call))
            for device in (DEVICE, "meta"):
                with pytest.raises(RuntimeError) as raised:
                    kernels.run(op, moved(call, device))
                assert str(raised.value) == shown, (device, on_host[which], a, b)
            if ": value " in shown:
                assert in_python(on_host[which], a=a, b=b, N=1) in (None, int(shown.split()[-1]))
    assert values > OPS * CASES * 8


def test_functions_of_floats(write):
    text = op_file("curves", "exp(x[i]) + log(abs(x[i])) * sqrt(x[i] + 2)").replace(
        "int64", "float64"
    )
    x = torch.tensor([-3, -1, 0, 0.5, 900], dtype=torch.float64, device=DEVICE)
    expected = x.exp() + x.abs().log() * (x + 2).sqrt()
    torch.testing.assert_close(jagforge.load(write(text)).step_up(x), expected, equal_nan=True)


def test_division_by_zero_is_an_error(write):
    divide = jagforge.load(write(op_file("dividing", "x[0] // x[i] + x[0] % x[i]")))
    for values, words in (
        ([7, 0], r"'x\[0\] // x\[i\]' divides by zero"),
        ([LOW, -1], "overflows"),
    ):
        with pytest.raises(RuntimeError, match=words), divide.checked():
            divide.step_up(torch.tensor(values, device=DEVICE))


def test_every_kind_of_reduction_over_any_skew(write, threads):
    step = {
        "for": ["b in B", "i in N, lengths[b] at a time"],
        "require": {"x[i] != 77": "x[{i}] is unlucky"},
        "sum": {"all": "x[i]", "weighted": "float(x[i]) * position(i)"},
        "min": {"least": "x[i]"},
        "max": {"most": "float(x[i])"},
        "write": {"sums": "all", "lows": "least", "floats": "weighted + max(most, 0)"},
    }
    args = {
        "lengths": {
            "type": "Tensor",
            "dtype": "int64",
            "shape": ["B"],
            "holds": "lengths summing to N",
        },
        "x": {"type": "Tensor", "dtype": "int64", "shape": ["N"]},
    }
    returns = {
        "sums": {"like": "lengths"},
        "lows": {"like": "lengths"},
        "floats": {"dtype": "float64", "shape": ["B"]},
    }
    ops = {"stats": {"args": args, "returns": returns, "steps": [{"segment_reduce": step}]}}
    path = write(json.dumps({"format": 1, "namespace": "reducing", "ops": ops}))
    kernels, op = Kernels(jagforge.load(path), DEVICE), read_spec(path).ops["stats"]
    lengths, x = torch.tensor([2, 0, 13_000, 40, 700, 1]), torch.arange(13_743) % 50 - 9
    found = moved(kernels.run(op, moved({"lengths": lengths, "x": x}, DEVICE)), "cpu")
    assert found[0].tolist() == [int(bag.sum()) for bag in x.split(lengths.tolist())]
    assert found[1].tolist() == [-9, HIGH, -9, -7, -9, 33]
    # No fault, a fault in each part of the giant segment, and one behind a sum that overflows.
    for count, faults in enumerate(
        [
            {},
            {9000: 77, 20: 77},
            {9000: 77, 13_001: 77},
            {0: HIGH, 1: 5, 600: 77},
            {5: HIGH, 13_020: 77},
        ],
        2,
    ):
        threads(count)
        call = {"lengths": lengths, "x": x.clone()}
        for at, value in faults.items():
            call["x"][at] = value
        expected = verdict(op, call)
        assert isinstance(expected, Refusal) == bool(faults)
        kernels.hold_to(op, moved(call, DEVICE), expected)


@pytest.mark.parametrize(
    "value",
    [
        "w if given(w) and x[i] > 0 else x[i]",
        "w if x[i] > 0 and given(w) and w > 0 else x[i]",
        "x[i] if x[i] <= 0 or not given(w) else w",
    ],
)
def test_a_test_along_a_row_protects_an_optional_value(write, value):
    text = f"""
        format: 1
        namespace: protected
        ops:
          choose:
            args:
              x: {{type: Tensor, dtype: float32, shape: [N, D]}}
              w: {{type: "Tensor?", like: x, shape: [D]}}
            returns: {{y: {{like: x}}}}
            steps: [map: {{for: i in N, write: {{"y[i]": "{value}"}}}}]
    """
    op, x = read_spec(write(text)).ops["choose"], torch.tensor([[1.0, -2.0]])
    assert interpret(op, {"x": x, "w": None})[0].tolist() == [[1, -2]]
    assert interpret(op, {"x": x, "w": torch.tensor([5.0, 6.0])})[0].tolist() == [[5, -2]]
