"""Trains the next-item model briefly, and then serves it from a cache, one new item at a time.

python examples/next_item/serve.py
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from itertools import islice

import torch
from histories import Batch, Sizes, batches
from models import NextItem, ops
from torch import Tensor
from train import Trainer, add_options

SCORE_TOLERANCE = 1e-4  # the two ways round differently


class Server:
    """For each block, it keeps the keys, values and times of each user's items, and their count."""

    def __init__(self, model: NextItem) -> None:
        self.model, sizes = model.eval(), model.sizes
        room, row = (sizes.users, sizes.longest), (sizes.heads, sizes.width // sizes.heads)
        self.caches = [
            (
                *(model.items.new_zeros(*room, *row) for _ in ("keys", "values")),
                torch.zeros(room, dtype=torch.int64),
                torch.zeros(sizes.users, dtype=torch.int64),
            )
            for _ in model.blocks
        ]

    @torch.no_grad()
    def __call__(
        self, users: Tensor, ids: Tensor, times: Tensor, offsets: Tensor, targets: int
    ) -> Tensor:
        """Each bag has a user's new items, which are kept, and then targets, which are scored.

        With no softmax, attention is a sum: over the bag, and over the cache.
        """
        x = self.model.items[ids]
        for block, cache in zip(self.model.blocks, self.caches, strict=True):
            u, q, k, v = block.project(x)
            bags, biases = (times, offsets, targets), (block.by_distance, block.by_time)
            attended = ops.attend(q, k, v, *bags, *biases)
            attended += ops.recall(q, *bags, *biases, users, *cache)
            ops.remember(k, v, *bags, users, *cache)
            x = block.gate(x, attended, u)
        return self.model.scores(x, offsets[1:, None] + torch.arange(-targets, 0))


def replay(server: Server, batch: Batch) -> tuple[Tensor, list[float]]:
    """Sends each history item by item, and then the targets: their scores, and each call's time."""
    targets, seconds = batch.target_rows.size(1), []

    def send(users: Tensor, rows: Tensor, targets: int) -> Tensor:
        offsets = rows.size(1) * torch.arange(len(users) + 1)
        ids, times = batch.ids[rows].flatten(), batch.times[rows].flatten()
        start = time.perf_counter()
        scores = server(users, ids, times, offsets, targets)
        seconds.append(time.perf_counter() - start)
        return scores

    lengths = batch.offsets.diff() - targets
    for place in range(int(lengths.max())):
        users = (place < lengths).nonzero()[:, 0]
        send(users, batch.offsets[users, None] + place, targets=0)
    return send(torch.arange(len(lengths)), batch.target_rows, targets), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_options(parser)
    options = parser.parse_args()

    sizes = Sizes(users=options.users, longest=options.longest, dropout=options.dropout)
    trainer, stream = Trainer("jagforge", sizes, options.seed), batches(sizes, options.seed)
    for batch in islice(stream, options.steps):
        trainer.step(batch)
    print(f"The loss went from {trainer.losses[0]:.2f} to {trainer.losses[-1]:.2f}.")

    batch, model = next(stream), trainer.model
    scores, (*appending, scoring) = replay(Server(model), batch)
    start = time.perf_counter()
    with torch.no_grad():
        expected = model.scores(model.encode(batch), batch.target_rows)
    full_pass = time.perf_counter() - start

    hits, apart = int((scores.argmax(1) == 0).sum()), float((scores - expected).abs().max())
    print(
        f"The next item is first among {sizes.targets} targets for {hits} of {sizes.users} users."
    )
    print(f"A call that appends takes {statistics.median(appending) * 1e3:.1f} ms in the median.")
    print(
        f"Scoring takes {scoring * 1e3:.1f} ms from the cache, and {full_pass * 1e3:.1f} without."
    )
    print(f"The scores are at most {apart:.1e} from those of the full pass.")
    if not apart <= SCORE_TOLERANCE:
        sys.exit(f"That is more than the {SCORE_TOLERANCE} that rounding explains.")


if __name__ == "__main__":
    main()
