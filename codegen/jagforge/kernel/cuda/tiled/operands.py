"""Writes how the operands of products get into shared memory."""

from __future__ import annotations

from dataclasses import dataclass

from ....ir import primitives as p
from ....ir.analysis import root_name
from ....ir.expr import Expr, Kind, rewriter, walk
from ....ir.expr import node as make
from ....ir.graph import Op
from ....ir.tensor import Tensor
from ....products import values as v
from ....products.outputs import reachable
from ....products.plan import Plan, in_a_block
from ....products.softmax import Sweep
from ...statements import Assign, call, intrinsic
from ...tile_code import BLOCK, TILE, member, number_at, position_at, stride_of
from .code import COLUMNS, Code, if_needed, is_across
from .keys import as_range

LINE = intrinsic("line")
_KEYS_IN_A_BLOCK, _QUERIES = p.const(32), intrinsic("tile.queries()")


def operands_of(op: Op, plan: Plan) -> list[Tensor]:
    """The tensors whose dtype decides whether tensor cores can run the plan's products."""
    factors: list[tuple[Expr, str]] = []  # each with the axis that makes it a matrix
    for own in plan.nodes:
        if isinstance(own, v.Rows):
            factors.append((own.operand.value, v.WIDTH))
        elif isinstance(own, v.Dots):
            factors.append((own.columns.value, v.WIDTH))
        elif isinstance(own, v.RowSum):
            factors += ((rows.value, v.WIDTH) for _, rows in own.products)
        if isinstance(own, v.RowSum | v.Across):
            weights = own.tiles if isinstance(own, v.RowSum) else [own.weight.value]
            parts = reachable(v.nodes_in(*weights))
            if not any(isinstance(part, v.Dots) for part in parts):
                factors += ((part.value, v.KEY) for part in parts if isinstance(part, v.Scalars))
    loads = (
        e for value, axis in factors for e in walk(value) if e.op is p.LOAD and axis in e.reads
    )
    read = [op.tensors[name] for name in dict.fromkeys(map(root_name, loads))]
    return [t for t in read if t.element_kind is Kind.FLOAT and not t.dtype_source.wide]


def define_rows(code: Code, plan: Plan, node: v.Rows) -> Expr:
    """The panel with an operand's row for each of the tile's queries."""
    operand, query = node.operand, plan.query
    load, width = (
        code.strided(operand.value, query, operand.width),
        if_needed(plan.when[node], operand.width),
    )
    across, count = is_across(load, query), code.value(width)
    slot = code.room.slot("QueryRows", width)
    panel = code.define("rows", code.panel("rows", across, slot, count))
    if load:
        source = code.source(load, query, operand.width, _QUERIES, as_range(p.ZERO, count))
        code.out.append(call(panel, "fetch", source))
        return panel
    with code.when(plan.when[node]) as own:
        own.out.append(call(panel, "pad"))
        with own.over(intrinsic("tile.for_lines"), variables=(query,), more=(LINE,)) as line:
            _fill_line(line, panel, query, operand)
    return panel


def _fill_line(code: Code, panel: Expr, row: Expr, operand: v.Operand) -> None:
    """With a row that is looked up, or else computed."""
    width = operand.width
    load = width and code.strided(operand.value, width, None)
    if load and stride_of(load.args[1], v.WIDTH) is p.ONE:
        origin = code.value(position_at(load.args[1], {v.WIDTH: p.ZERO}))
        tensor = code.tensors[root_name(load)].ref
        matrix = intrinsic("tiles::matrix({0}, {1}, 0, 1)", tensor, origin)
        code.out.append(call(panel, "fetch", code.counter(row.name), matrix))
        return
    ends = ("{0}.first_column", "{0}.first_column + {0}.columns")
    first, last = (intrinsic(f"int({end})", panel) for end in ends)
    code.write_line(panel, (first, last), width, operand.value)


def _identity(operand: v.Operand) -> tuple[Expr, Expr | None]:
    """The same for an operand of a dot and of a sum of rows that have the same numbers."""

    def rule(expr: Expr) -> Expr:
        if expr.op in p.LOOP_VARIABLES:
            return p.index(expr.name, expr.stop, expr.start)
        if expr.op is p.CONVERT and expr.args[0].op is p.LOAD and expr.args[0].kind is Kind.FLOAT:
            return make(p.LOAD, expr.kind, *expr.args[0].args)
        return expr

    return rewriter(rule)(operand.value), operand.width and operand.width.stop


@dataclass(frozen=True)
class _KeyRows:
    operand: v.Operand
    when: Expr
    is_whole: bool  # a dot needs all of its columns, and a sum of rows only those of one sweep
    slot: Expr
    across: bool
    source: Expr | None  # if they are a matrix of a tensor


@dataclass(frozen=True)
class _Weights:
    slot: Expr
    across: bool
    source: Expr


def columns_held(sweep: Sweep) -> int:
    """Of each sum of rows. A thread has room for 128 sums, which is 256 columns."""
    count = sum(isinstance(node, v.RowSum) for node in sweep.members)
    return 128 if count <= 2 else 64 if count <= 4 else 32


class Stages:
    """What a sweep fetches for each block of keys, a turn before it is read."""

    def __init__(self, code: Code, plan: Plan, sweep: Sweep, keys: Expr, phase: int) -> None:
        """`keys` is the range of the sweep."""
        self._plan, self._key, room = plan, sweep.members[0].keys.key, code.room
        nodes = in_a_block(sweep.made)
        users: dict[object, list[tuple[v.Node, v.Operand]]] = {}
        for node in (*nodes, *sweep.members):
            rows = [rows for _, rows in node.products] if isinstance(node, v.RowSum) else []
            for operand in [node.columns] if isinstance(node, v.Dots) else rows:
                users.setdefault(_identity(operand), []).append((node, operand))
        self._rows: dict[object, _KeyRows] = {}
        for identity, own in users.items():
            operand, when = own[0][1], plan.when_any(node for node, _ in own)
            is_whole, width = isinstance(own[0][0], v.Dots), if_needed(when, operand.width)
            held = width if is_whole else p.measure(p.MIN, width, p.const(columns_held(sweep)))
            load = code.strided(operand.value, self._key, operand.width)
            across, columns = is_across(load, self._key), as_range(p.ZERO, code.value(width))
            source = load and code.source(load, self._key, operand.width, keys, columns)
            slot = room.slot("KeyRows", held, phase)
            self._rows[identity] = _KeyRows(operand, when, is_whole, slot, across, source)
        self._numbers = {
            node: room.slot("KeyNumbers", phase=phase)
            for node in nodes
            if isinstance(node, v.KeyNumbers)
        }
        self.weights: dict[v.Node, _Weights] = {}
        for node in (own for own in nodes if isinstance(own, v.Scalars)):
            load = code.strided(node.value, plan.query, self._key)
            if load and _may_be_rounded(code, node, load, sweep, nodes):
                width = p.choice(plan.when[node], _KEYS_IN_A_BLOCK, p.ZERO)
                across = is_across(load, plan.query)
                source = code.source(load, plan.query, self._key, _QUERIES, keys)
                self.weights[node] = _Weights(room.slot("Weights", width, phase), across, source)

    def fetch(self, code: Code) -> None:
        key, plan = self._key, self._plan
        for rows in self._rows.values():
            panel, operand = code.define("rows", self._panel(code, rows)), rows.operand
            if rows.source:
                code.out.append(call(panel, "fetch", rows.source))
                continue
            with code.when(rows.when) as own:
                own.out.append(call(panel, "pad"))
                function = intrinsic("tile.for_lines")
                with own.over(function, BLOCK, variables=(key,), more=(LINE,)) as line:
                    _fill_line(line, panel, key, operand)
        for node, weights in self.weights.items():
            with code.when(plan.when[node]) as own:
                own.out.append(call(self.panel_of_weights(own, node), "fetch", weights.source))
        for number, (numbers, slot) in enumerate(self._numbers.items()):
            table, function = member(TILE, "numbers", slot, BLOCK), intrinsic("tile.for_keys")
            with (
                code.when(plan.when[numbers]) as own,
                own.over(function, BLOCK, p.const(number), variables=(key,)) as one,
            ):
                value = one.value(numbers.value)
                one.out.append(Assign(number_at(table, one.counter(key.name)), value))

    def name_numbers(self, code: Code) -> None:
        for node, slot in self._numbers.items():
            code.handles[node] = code.define("of_keys", member(TILE, "numbers", slot, BLOCK))

    def panel_of_weights(self, code: Code, node: v.Node) -> Expr:
        return code.panel("weights", self.weights[node].across, self.weights[node].slot, BLOCK)

    def for_dots(self, code: Code, operand: v.Operand) -> Expr:
        return self._panel(code, self._rows[_identity(operand)])

    def for_sums(self, code: Code, operand: v.Operand) -> Expr:
        rows = self._rows[_identity(operand)]
        panel = self._panel(code, rows)
        return member(panel, "from_column", intrinsic("columns.first")) if rows.is_whole else panel

    def _panel(self, code: Code, rows: _KeyRows) -> Expr:
        first, count = p.ZERO, code.value(if_needed(rows.when, rows.operand.width))
        if not rows.is_whole:
            first, count = intrinsic("columns.first"), member(COLUMNS, "count", count)
        return code.panel("rows", rows.across, rows.slot, BLOCK, first, count)


def _may_be_rounded(
    code: Code, node: v.Scalars, load: Expr, sweep: Sweep, nodes: list[v.Node]
) -> bool:
    """Whether a matrix of pairs has the format's dtype, or is only ever an operand of products."""
    readers = [own for own in (*nodes, *sweep.made) if node in own.inputs]
    tiles = [tile for own in readers if isinstance(own, v.RowSum) for tile in own.tiles]
    is_operand = all(isinstance(own, v.RowSum) for own in readers) and all(
        tile.op is v.HELD for tile in tiles if node in v.nodes_in(tile)
    )
    return node.value.kind is Kind.REAL and (is_operand or root_name(load) in code.room.typed)
