"""The `jagforge` command. Only the commands that compile import torch."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ..diagnostics import UserError
from ..version import __version__
from . import building, files, housekeeping


def _setting(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    if not value.replace("_", "").isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not like N=1000000")
    return name, int(value)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def _days(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of days")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jagforge",
        description="Turns a YAML description of sparse and jagged PyTorch ops into an extension.",
        epilog="To start: jagforge init my_ops && jagforge test my_ops/ops.yaml",
    )
    parser.add_argument("--version", action="version", version=f"jagforge {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(run: files.Command, *operands: str) -> argparse.ArgumentParser:
        summary = (run.__doc__ or "").splitlines()[0]
        sub = commands.add_parser(run.__name__, help=summary, description=run.__doc__)
        sub.set_defaults(run=run)
        for operand in operands:
            sub.add_argument(operand, type=Path, metavar=operand.upper())
        return sub

    def choose(
        sub: argparse.ArgumentParser, backends: Sequence[str] = (), default: str = ""
    ) -> None:
        sub.add_argument(
            "--ops", nargs="+", metavar="OP", help="only these, and what their gradients call"
        )
        if backends:
            sub.add_argument("--backends", nargs="+", choices=backends, help=f"default: {default}")

    def output(sub: argparse.ArgumentParser, default: str) -> None:
        sub.add_argument(
            "-o", "--out", type=Path, metavar="DIR", help=f"default: {default}/ beside FILE"
        )

    usable = "cpu, and cuda if torch is built for it and there is an nvcc"
    command(files.init, "dir")
    command(files.check, "file")
    generate = command(files.generate, "file")
    choose(generate, ("cpu", "cuda"), "both")
    output(generate, "generated")
    generate.add_argument(
        "--docs", type=Path, metavar="PAGE", help="also write a Markdown page of the ops"
    )
    build = command(building.build, "file")
    choose(build, building.BACKENDS, usable)
    output(build, "generated")
    test = command(building.test, "file")
    choose(test, building.BACKENDS, "cpu, cuda-emulated, and cuda if there is a GPU")
    test.add_argument("--seed", type=int, default=0, help="the first seed (default: 0)")
    test.add_argument(
        "--calls", type=_count, default=40, help="random valid calls of each op (default: 40)"
    )
    test.add_argument("--verbose", action="store_true", help="name the checks that never failed")
    test.add_argument("--quick", action="store_true", help="only the examples and the random calls")
    test.add_argument(
        "--sanitize", action="store_true", help="build with AddressSanitizer and UBSan"
    )
    test.add_argument(
        "--all-targets",
        action="store_true",
        help="also compile the vector code that this processor does not run, as other commands do",
    )
    bench = command(building.bench, "file")
    choose(bench)
    bench.add_argument(
        "--set",
        nargs="+",
        type=_setting,
        default=[],
        metavar="N=VALUE",
        help="sizes and integer arguments",
    )
    bench.add_argument("--device", choices=building.BACKENDS, default="cpu")
    bench.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    bench.add_argument("--seconds", type=float, default=1, help="for each op (default: 1)")
    explain = command(files.explain, "file")
    explain.add_argument("op", metavar="OP")
    explain.add_argument("--checks", action="store_true", help="also show what can fail")
    explain.add_argument(
        "--statements", choices=("cpu", "cuda"), help="also show that device's, after each pass"
    )
    command(files.compat, "old", "new")
    wheel = command(building.wheel, "file")
    choose(wheel, ("cpu", "cuda"), usable)
    output(wheel, "dist")
    command(files.schema)
    command(housekeeping.cache).add_argument(
        "--prune",
        nargs="?",
        type=_days,
        const=30,
        metavar="DAYS",
        help="remove what has not been used for so long (default: 30; 0 removes everything)",
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return int(options.run(options) or 0)
    except UserError as error:
        print(error, file=sys.stderr)
    except OSError as error:
        print(f"jagforge: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 1
