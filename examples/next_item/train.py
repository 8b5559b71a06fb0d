"""Trains a next-item model on jagforge's ops, beside the same model in plain PyTorch.

python examples/next_item/train.py
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from importlib.util import find_spec
from itertools import accumulate, islice
from pathlib import Path

import memory
import torch
from histories import Batch, Sizes, batches
from models import NextItem
from plain import ByBag, Padded

FORMS = {
    "jagforge": (NextItem, "jagforge"),
    "eager": (Padded, "padded PyTorch, eager"),
    "compiled": (Padded, "padded PyTorch, compiled"),
    "bags": (ByBag, "matmuls for each bag, eager"),
    "bags-compiled": (ByBag, "matmuls for each bag, the rest compiled"),
}
LOSS_TOLERANCE = 1e-3  # the forms round differently, and training compounds that


class Trainer:
    def __init__(self, form: str, sizes: Sizes, seed: int) -> None:
        torch.manual_seed(seed)
        model, self.label = FORMS[form]
        self.form, self.model = form, model(sizes)
        items, *others = self.model.parameters()
        groups = [{"params": [items], "lr": 1e-2}, {"params": others, "lr": 1e-3}]
        self.optimizer = torch.optim.Adam(groups, eps=1e-6, fused=True)
        self.peak = 0  # bytes
        self.losses: list[float] = []
        self.seconds: list[float] = []
        if form.endswith("compiled"):
            self.model.compile(fullgraph=model is Padded)

    def warm_up(self, batch: Batch, other: Batch) -> None:
        """Compile, and find the peak memory. The weights stay as they are."""
        for each in (batch, other):  # what follows a graph break learns from two that sizes vary
            for tensor in (each.ids, each.times, each.places, each.history_rows, each.candidates):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)  # one graph then serves every batch
            self.model(each).backward()
        self.optimizer.zero_grad()
        weights_and_moments = 3 * sum(weight.nbytes for weight in self.model.parameters())
        self.peak = weights_and_moments + memory.peak_of(lambda: self.model(batch).backward())
        self.optimizer.zero_grad()

    def step(self, batch: Batch) -> None:
        start = time.perf_counter()
        loss = self.model(batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(loss.item())


def train(trainers: list[Trainer], sizes: Sizes, steps: int, seed: int) -> None:
    """The trainers take turns at each batch, so a busy machine slows them alike."""
    for trainer in trainers:
        print(f"warming up {trainer.form} ...", end=" ", flush=True)
        start = time.perf_counter()
        trainer.warm_up(*islice(batches(sizes, seed), 2))
        print(f"{time.perf_counter() - start:.1f} s, which the times below leave out")
    memory.keep_what_is_freed()
    print("\nstep" + "".join(f"{trainer.form:>24}" for trainer in trainers))
    for step, batch in enumerate(islice(batches(sizes, seed), steps), 1):
        for trainer in trainers:
            trainer.step(batch)
        if step in (1, steps) or step % 10 == 0:
            cells = (
                f"loss {each.losses[-1]:.4f} at {sum(each.seconds):.1f} s" for each in trainers
            )
            print(f"{step:4}" + "".join(f"{cell:>24}" for cell in cells), flush=True)


def report(trainers: list[Trainer]) -> None:
    print(f"\n{'':14}{'median step':>20}{'peak memory':>20}   on {torch.get_num_threads()} threads")
    rows = [(statistics.median(each.seconds), each.peak) for each in trainers]
    for trainer, (seconds, peak) in zip(trainers, rows, strict=True):
        timed = f"{seconds * 1e3:.0f} ms ({seconds / rows[0][0]:.1f}x)"
        held = f"{peak / 2**20:.0f} MiB ({peak / rows[0][1]:.1f}x)"
        print(f"{trainer.form:14}{timed:>20}{held:>20}")
    steps = {each.form: statistics.median(each.seconds) for each in trainers}
    if (ours := steps.pop("jagforge", None)) and steps:
        best = min(steps, key=lambda form: steps[form])
        print(f"\njagforge has {steps[best] / ours:.2f} times the speed of the best other, {best}.")


def plot(trainers: list[Trainer], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for trainer in trainers:
        axes.plot(list(accumulate(trainer.seconds)), trainer.losses, label=trainer.label)
    axes.set(xlabel="Seconds of training, without compiling", ylabel="Loss", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not at least 1")
    return int(text)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=positive, default=80)
    parser.add_argument("--users", type=positive, default=Sizes.users, help="in a batch")
    parser.add_argument("--longest", type=positive, default=Sizes.longest, help="history")
    parser.add_argument("--dropout", type=float, default=Sizes.dropout)
    parser.add_argument("--seed", type=int, default=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_options(parser)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--plot", type=Path, default=Path("next_item.svg"), metavar="FILE")
    options = parser.parse_args()

    sizes = Sizes(users=options.users, longest=options.longest, dropout=options.dropout)
    trainers = [Trainer(form, sizes, options.seed) for form in options.forms]
    train(trainers, sizes, options.steps, options.seed)
    report(trainers)
    losses = torch.tensor([trainer.losses for trainer in trainers])
    apart = float((losses - losses[0]).abs().max())
    print(f"\nThe losses of a step are at most {apart:.1e} apart.")
    if find_spec("matplotlib"):
        plot(trainers, options.plot)
        print(f"The loss against time is in {options.plot}.")
    else:
        print("For a plot of the loss against time, install matplotlib.")
    if sizes.dropout:
        print("Each form drops other elements. With --dropout 0, the losses must agree.")
    elif not apart <= LOSS_TOLERANCE:
        sys.exit(f"That is more than the {LOSS_TOLERANCE} that rounding explains.")


if __name__ == "__main__":
    main()
