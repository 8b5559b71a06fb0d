"""Trains TorchRec's own DLRM on jagforge's tables. FBGEMM need not be installed.

torchrun --standalone --nproc-per-node 2 examples/torchrec_dlrm.py
"""

# ruff: noqa: E402
import argparse
import statistics
import time
from itertools import cycle, islice
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=40, help="train until this step")
parser.add_argument("--checkpoint", type=Path, help="save here every 10 steps, and resume from it")
parser.add_argument("--large", action="store_true", help="26 tables of 100,000 x 64, to time it")
parser.add_argument("--stock", action="store_true", help="use FBGEMM, which must be installed")
options = parser.parse_args()

if not options.stock:
    import jagforge_ops

    jagforge_ops.take_over(tables=True)  # before TorchRec is imported; the rest is unchanged

import torch
import torch.distributed as dist
import torchrec
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward
from torchrec.datasets.random import RandomRecDataset
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

TABLES, ROWS, WIDTH, BATCH, BAG = (
    (26, 100_000, 64, 1024, 20) if options.large else (4, 1000, 16, 64, 3)
)
KEYS, DENSE, CPU = [f"feature{number}" for number in range(TABLES)], 13, torch.device("cpu")


def sharded_model() -> DistributedModelParallel:
    """TorchRec's planner places the tables, and backward updates the rows that a batch read."""
    size = {"num_embeddings": ROWS, "embedding_dim": WIDTH}
    configs = [torchrec.EmbeddingBagConfig(name=key, feature_names=[key], **size) for key in KEYS]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.05})
    model = DLRMTrain(DLRM(tables, DENSE, [128, WIDTH], [256, 64, 1]))
    return DistributedModelParallel(model, device=CPU)


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = sharded_model()
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    optimizer = torch.optim.SGD(dense.values(), lr=0.1)

    # These are views of the model's own tensors, so loading into them restores it.
    state = {"model": model.state_dict(), "tables": model.fused_optimizer.state_dict(), "step": 0}
    # Torch writes `.metadata` last, so a checkpoint that was cut short is passed over.
    if options.checkpoint and (whole := sorted(options.checkpoint.glob("*/.metadata"))):
        load(state, checkpoint_id=whole[-1].parent)

    data = RandomRecDataset(
        KEYS, BATCH, ROWS, ids_per_feature=BAG, num_dense=DENSE, manual_seed=dist.get_rank()
    )
    batches = islice(cycle(list(islice(data, 10))), state["step"], options.steps)
    pipeline, seconds = TrainPipelineSparseDist(model, optimizer, CPU), []
    for step in range(state["step"] + 1, options.steps + 1):
        start = time.perf_counter()
        loss, _logits, _labels = pipeline.progress(batches)
        seconds.append(time.perf_counter() - start)
        if step % 10 == 0 and dist.get_rank() == 0:
            milliseconds = 1000 * statistics.median(seconds[-10:])
            print(f"step {step}: loss {loss:.6f}, {milliseconds:.1f} ms a step")
        if step % 10 == 0 and options.checkpoint:
            save(state | {"step": step}, checkpoint_id=options.checkpoint / f"{step:09}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
