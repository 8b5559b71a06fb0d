"""What `jagforge test attention.yaml` compares the kernels with."""

from itertools import pairwise

import torch
from torch import Tensor


def causal_attention(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, scale: float) -> Tensor:
    out = torch.zeros_like(q)
    for start, stop in pairwise(offsets.tolist()):
        scores = scale * torch.einsum("ihd,jhd->hij", q[start:stop], k[start:stop])
        weights = torch.nn.functional.silu(scores).tril()
        out[start:stop] = torch.einsum("hij,jhd->ihd", weights, v[start:stop])
    return out
