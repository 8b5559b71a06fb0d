"""Random ops that are products: attention, matmuls by bag, and maxima over products.

Their seeds start at `FIRST_SEED`. `attention`, `matmuls` and `nests` draw steps, from the parts
that `draft` has, and `tiles` makes the calls whose sizes cross the edges of a kernel's tiles.
"""

from __future__ import annotations

from ..draft import Entry
from .attention import attention, late_interaction
from .draft import ProductDraft
from .matmuls import layers, outer_products
from .nests import nests

FIRST_SEED = 1_000_000
_STEPS = {attention: 11, layers: 6, outer_products: 1, late_interaction: 1}


def draw_product(seed: int) -> Entry:
    op = ProductDraft(seed)
    step = nests if seed % 4 == 3 else op.random.choices([*_STEPS], [*_STEPS.values()])[0]
    (attention if op.has_state else step)(op)
    return op.entry()
