"""The table of embedding tables. Each contender trains a copy of its own, on the same batches."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jagforge.tables import table
from jagforge.timing import fresh_pages, race
from jagforge_tables import EmbeddingTables, Optimizer

from .rows import agree

RATE, EPS = 0.01, 1e-4
BATCHES = 12  # that take turns, so that a call does not find the rows of the last in the cache
FORWARD, OURS = "forward", "ours"

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Tables:
    name: str
    widths: tuple[int, ...]
    rows: int
    ids_in_a_bag: int
    is_zipf: bool = False
    pooling: str | None = "sum"
    works: tuple[str, ...] = (FORWARD, "sgd", "rowwise_adagrad")
    batch: int = 2048
    dtype: torch.dtype = torch.float32
    is_stochastic: bool = False  # FBGEMM leaves that out on the CPU

    def draw(self, device: str = "cpu") -> Batch:
        """With Zipf's law, a row's share is 1 over its rank. Hot rows are spread over the table."""
        bags = len(self.widths) * self.batch
        chances = torch.rand(bags * self.ids_in_a_bag, dtype=torch.float64, device=device)
        ids = (self.rows**chances).long() * 7919 if self.is_zipf else (self.rows * chances).long()
        return ids % self.rows, torch.arange(bags + 1, device=device) * self.ids_in_a_bag

    def ours(self, work: str, device: str = "cpu") -> EmbeddingTables:
        settings = {} if work == "sgd" else {"eps": EPS}
        return EmbeddingTables(
            [(self.rows, width) for width in self.widths],
            pooling=self.pooling,
            optimizer=None if work == FORWARD else Optimizer(work, None, RATE, **settings),
            frozen=work == FORWARD,
            dtype=self.dtype,
            output_dtype=torch.float32,
            device=device,
            stochastic_rounding=self.is_stochastic,
        )


ONE_ID = Tables("one id", (64,) * 26, 100_000, 1)
ZIPF = Tables("20 Zipf ids", (128,) * 8, 500_000, 20, is_zipf=True)
UNPOOLED = replace(ZIPF, name="unpooled", pooling=None, works=(FORWARD, "rowwise_adagrad"))
TABLES = [
    replace(ONE_ID, works=(*ONE_ID.works, "adam")),
    replace(ZIPF, works=(*ZIPF.works, "adam")),
    UNPOOLED,
]
SHAPES = [
    Tables("mixed widths", (16, 32, 64, 128, 20, 256) * 4, 100_000, 5, is_zipf=True),
    replace(ONE_ID, name="float16", dtype=torch.float16),
    replace(ONE_ID, name="stochastic", dtype=torch.float16, is_stochastic=True, works=("sgd",)),
    replace(ZIPF, name="Zipf, float16", dtype=torch.float16),
    replace(ONE_ID, name="ten times the batch", batch=20480),
    replace(ONE_ID, name="ten times the rows", widths=(64,) * 8, rows=1_000_000),
    replace(ONE_ID, name="batch of 64", batch=64),
]


@dataclass(frozen=True)
class Contender:
    look_up: Callable[[Tensor, Tensor], Tensor]
    weights: list[Tensor]
    finish: Callable[[], object] = lambda: None


def _fbgemm(tables: Tables, work: str) -> Contender:
    tbe = importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    place = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(tables.rows, width, *place) for width in tables.widths],
        optimizer=tbe.OptimType["EXACT_SGD" if work == FORWARD else f"EXACT_{work.upper()}"],
        learning_rate=RATE,
        eps=EPS,
        pooling_mode=tbe.PoolingMode[(tables.pooling or "none").upper()],
        weights_precision=tbe.SparseType.from_dtype(tables.dtype),
        stochastic_rounding=False,
    )
    return Contender(module, module.split_embedding_weights())


def _torch(tables: Tables, work: str) -> Contender:
    """A sparse table for each feature."""
    shapes = ((tables.rows, width) for width in tables.widths)
    weights = [nn.Parameter(torch.empty(shape, dtype=tables.dtype)) for shape in shapes]
    # It adds eps before the bias is corrected, so this is the same formula at the first step.
    adam = torch.optim.SparseAdam(weights, RATE, eps=EPS * (1 - 0.999) ** 0.5)
    optimizer = adam if work == "adam" else torch.optim.SGD(weights, RATE)

    def look_up(ids: Tensor, offsets: Tensor) -> Tensor:
        pairs = zip(ids.chunk(len(weights)), weights, strict=True)
        if tables.pooling is None:
            return torch.cat([F.embedding(own, weight, sparse=True) for own, weight in pairs])
        starts = offsets[: tables.batch]
        pooled = [F.embedding_bag(own, w, starts, mode="sum", sparse=True) for own, w in pairs]
        return torch.cat(pooled, 1).float()

    def finish() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return Contender(look_up, [weight.detach() for weight in weights], finish)


def _contenders(tables: Tables, work: str) -> dict[str, Contender]:
    module = tables.ours(work)
    found = {OURS: Contender(module, [*map(module.table, range(len(tables.widths)))])}
    if work != "adam":
        found["FBGEMM"] = _fbgemm(tables, work)
    if work != "rowwise_adagrad" and (work == FORWARD or tables.dtype == torch.float32):
        found["torch"] = _torch(tables, work)
    for peer in [*found.values()][1:]:
        for theirs, ours in zip(peer.weights, found[OURS].weights, strict=True):
            theirs.copy_(ours)
    return found


def _call(own: Contender, batches: Iterator[Batch], grad: Tensor | None) -> Callable[[], Tensor]:
    def call() -> Tensor:
        with torch.set_grad_enabled(grad is not None):
            found = own.look_up(*next(batches))
        if grad is not None:
            found.backward(grad)
            own.finish()
        return found.detach()

    return call


def _lines(
    tables: Tables, work: str, threads: Sequence[int], seconds: float
) -> Iterator[list[str]]:
    torch.manual_seed(0)
    with fresh_pages():
        contenders = _contenders(tables, work)
    batches = [tables.draw() for _ in range(BATCHES)]
    with torch.no_grad():
        grad = None if work == FORWARD else torch.randn_like(contenders[OURS].look_up(*batches[0]))
    calls = {who: _call(own, cycle(batches), grad) for who, own in contenders.items()}
    results = {who: [call(), *contenders[who].weights] for who, call in calls.items()}
    for who, theirs in results.items():
        ours = [own.to(tables.dtype) for own in results[OURS]]
        agree(f"{tables.name}, {work}: {who} and ours", ours, theirs)
    for count in threads:
        torch.set_num_threads(count)
        times = race(calls, seconds, brief=True)
        ratios = (f"{times[who] / times[OURS]:.2f}" if who in times else "" for who in _PEERS)
        yield [tables.name, work, str(count), f"{times[OURS] * 1e3:.2f}", *ratios]


_PEERS = ("FBGEMM", "torch")


def embedding_table(chosen: Sequence[Tables], threads: Sequence[int], seconds: float) -> str:
    lines = (_lines(own, work, threads, seconds) for own in chosen for work in own.works)
    headings = ["Tables", "Work", "Threads", "ms", *(f"Times {who}" for who in _PEERS)]
    return table(headings, [line for own in lines for line in own])
