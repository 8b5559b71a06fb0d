"""How a kernel reaches each tensor, and which formats of cuda/rows/formats.cuh it is built for."""

from __future__ import annotations

from collections.abc import Iterable

from ...dtypes import BY_NAME
from ...ir import primitives as p
from ...ir.algebra import same
from ...ir.expr import Expr, Kind, walk
from ...ir.graph import Op
from ...ir.tensor import Tensor
from ..cpp import CppPrinter
from ..rows import tree
from .loops import is_on_host

_FLOAT32, _FLOAT64 = BY_NAME["float32"], BY_NAME["float64"]


def row_start(position: Expr) -> Expr | None:
    """If the position runs along one whole row."""
    *others, column = p.indices_of(position)
    if column.stripped.op is not p.COLUMN or any(index.column for index in others):
        return None
    if not others:
        return p.ZERO
    width = position.args[-2]
    row = position.with_args(position.args[:-2]) if others[1:] else others[0]
    return p.mul(row, width) if same(width, column.stripped.stop) else None


def _is_wide(tensor: Tensor) -> bool:
    return tensor.dtype_source.wide or tensor.dtypes == (_FLOAT32,)


class Tensors:
    def __init__(self, op: Op, root: Expr, cpp: CppPrinter) -> None:
        self._op, self._cpp = op, cpp
        nodes = list(walk(root))
        accesses = self._accesses = [e for e in nodes if e.op in (p.LOAD, tree.STORE)]
        along = [e for e in accesses if e.args[1].column]
        self._with_rows = self._named(e.args[0] for e in along)
        rows = self._floats(e.args[0] for e in along if row_start(e.args[1]))
        self._own = [t for t in rows if not _is_wide(t)]
        self._wide = [t for t in rows if _is_wide(t)]
        real = self._floats(e.args[0] for e in accesses if e.kind is Kind.REAL or e in along)
        self._others = [t for t in real if t not in rows]
        columns = (e.args[1] for e in nodes if e.op in (p.REDUCE, tree.EACH))
        self._columns = list(dict.fromkeys(var for var in columns if var.op is p.COLUMN))
        # Only single tensors, each reached by its name, are sure to fit a tuned format.
        self._tuned = all(map(is_on_host, self._columns)) and all(
            e.args[0].stripped.op is p.NAME for e in along
        )

    def _named(self, handles: Iterable[Expr]) -> list[Tensor]:
        """The tensors and lists of the op that some expressions of those kinds may stand for."""

        def sources(handle: Expr) -> list[Tensor]:
            core = handle.stripped
            if core.op is p.NAME:
                return [self._op.tensors[core.name]] if core.name in self._op.tensors else []
            inner = (arg for arg in core.operands if arg.kind in (Kind.TENSOR, Kind.TENSORS))
            return [tensor for arg in inner for tensor in sources(arg)]

        return list(dict.fromkeys(tensor for handle in handles for tensor in sources(handle)))

    def _floats(self, handles: Iterable[Expr]) -> list[Tensor]:
        return [t for t in self._named(handles) if t.element_kind is Kind.FLOAT]

    def _lists(self, tensors: Iterable[Tensor]) -> str:
        names = ((self._cpp(t.ref), t.ref.kind is Kind.TENSORS) for t in tensors)
        return f"{{{', '.join(n if listed else f'jf::as_list({n})' for n, listed in names)}}}"

    def accessor(self, handle: Expr, of_row: bool) -> str | None:
        """A number goes through one if its tensor is sure to have the dtype of some rows."""
        tensors = self._floats([handle])
        if of_row and tensors:
            return "Format_::Wide" if all(map(_is_wide, tensors)) else "Format_::Own"
        sources = {t.dtype_source for t in self._own if not t.optional}
        shares = handle.stripped.op is p.NAME and tensors and tensors[0].dtype_source in sources
        return "Format_::Own" if shares else None

    @property
    def formats(self) -> list[str]:
        rows = [*self._own, *self._wide]
        precise = [*rows, *self._others]
        tuned = self._tuned and bool(rows)
        narrow = all(any(dtype.bits == 16 for dtype in t.dtypes) for t in self._own)
        possible = {
            "Float32": tuned and all(_FLOAT32 in t.dtypes for t in rows),
            "SixteenBits": tuned and bool(self._own) and narrow,
            "Floats": all(t.optional or t.dtypes != (_FLOAT64,) for t in precise),
            "Doubles": any(_FLOAT64 in t.dtypes for t in precise)
            or (bool(precise) and not any(t.always_there for t in precise)),
        }
        return [name for name, is_possible in possible.items() if is_possible]

    @property
    def _widths(self) -> list[str]:
        widest = f"jf::teams::widest_row({self._lists(self._with_rows)})"
        widths = (self._cpp(var.stop) if is_on_host(var) else widest for var in self._columns)
        return list(dict.fromkeys(widths))

    @property
    def fit(self) -> list[str]:
        lists = map(self._lists, (self._own, self._wide, self._others))
        return [*lists, f"{{{', '.join(self._widths)}}}"]

    @property
    def width(self) -> str:
        return f"jf::teams::greatest({{{', '.join(self._widths)}}})"

    def most_rows(self, var: Expr) -> str:
        """Of the tensors whose rows a loop goes through, or else of any."""
        walked = [e for e in self._accesses if p.indices_of(e.args[1])[0].stripped is var]
        tensors = self._named(e.args[0] for e in walked or self._accesses)
        return f"jf::teams::most_rows({self._lists(tensors)})"
