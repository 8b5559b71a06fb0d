from ..ir.graph import Op


def accumulate(op: Op) -> Op:
    return op
