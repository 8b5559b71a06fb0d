"""What the pattern means. The tests hold both kernels to this."""

from torch import Tensor


def reference(iterations: list[dict[str, int]], source: Tensor, target: Tensor) -> None:
    for values in iterations:
        run = slice(values["first"], values["first"] + values["length"])
        target[run] = source[run].sort().values
