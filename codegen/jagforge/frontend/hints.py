"""What to write instead, for expressions that come from habits of Python and PyTorch."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable

Text = Callable[[ast.expr], str]  # how the file spells a part of an expression
IsFunction = Callable[[str], bool]

_MODULES = ("torch", "math", "np", "numpy", "F", "torch.nn.functional", "torch.special")
# Other libraries' functions, with {0}, {1}... for their arguments. Each can stand as an operand.
_EQUIVALENTS = {
    "pow": "({0} ** {1})",
    "square": "({0} ** 2)",
    "rsqrt": "(1.0 / sqrt({0}))",
    "where": "({1} if {0} else {2})",
    "masked_fill": "({2} if {1} else {0})",
    "maximum": "max({0}, {1})",
    "minimum": "min({0}, {1})",
    "clamp": "min(max({0}, {1}), {2})",
    "clip": "min(max({0}, {1}), {2})",
    "sign": "(float({0} > 0) - float({0} < 0))",
    "isnan": "({0} != {0})",
    "norm": "sqrt(dot({0}, {0}))",
    "matmul": "({0} @ {1})",
    "mm": "({0} @ {1})",
    "bmm": "({0} @ {1})",
    "mv": "({1} @ {0}.T)",
    "linear": "({0} @ {1}.T)",
    "t": "{0}.T",
}
_REDUCTIONS = {name: name for name in ("sum", "mean", "max", "min")} | {
    "amax": "max",
    "amin": "min",
}
_SIZES = "use the name that the size has in its 'shape'"
_SPREADS = "leave that out, as a number beside a row is spread over it"

FOR_A_MATRIX = "a matrix can only stand after '@'; one more index gives a row of it"
FOR_INTEGERS = "only tensors of floats or of bools have rows and matrices"
FOR_NEXT = "it can be used in the iterations of a 'scan'; under 'last', a state's own name is final"
FOR_NO_MAP = "write the product to a temporary in a 'map', outside any fold"
WHAT_A_MATRIX_IS = "a matrix leaves out the last two sizes of a tensor, as w[b] does of [B, K, M]"


def _operand(tree: ast.expr, text: Text) -> str:
    simple = isinstance(tree, ast.Name | ast.Constant | ast.Subscript | ast.Call)
    return text(tree) if simple else f"({text(tree)})"


def for_function(name: str, arguments: list[ast.expr], text: Text) -> str:
    form = _EQUIVALENTS.get(name, "")
    if not form or f"{{{len(arguments) - 1}}}" not in form or f"{{{len(arguments)}}}" in form:
        return ""
    return f"write {form.format(*(_operand(argument, text) for argument in arguments))}"


def _for_method(call: ast.Call, method: ast.Attribute, text: Text, is_function: IsFunction) -> str:
    """For `x.f(...)` and `torch.f(x, ...)`."""
    name = method.attr
    arguments = call.args if text(method.value) in _MODULES else [method.value, *call.args]
    if name in ("size", "unsqueeze"):
        return _SIZES if name == "size" else _SPREADS
    if name == "transpose" and arguments:
        return f"write {_operand(arguments[0], text)}.T"
    has_dim = all(re.fullmatch(r"-?\d+", text(argument)) for argument in arguments[1:])
    if name in _REDUCTIONS and arguments and has_dim:
        along = f"{_REDUCTIONS[name]}({text(arguments[0])})"
        return f"write {along} to go along a row, or a generator to go over rows"
    if name in ("clamp", "clip") and call.keywords:
        return "write max(x, least) or min(x, most)"
    if is_function(name) and not call.keywords:
        return f"write {name}({', '.join(map(text, arguments))})"
    return for_function(name, arguments, text) or "the language has no modules or methods"


def for_unsupported(tree: ast.expr, text: Text, is_function: IsFunction) -> str:
    """For syntax that the language does not have."""
    match tree:
        case ast.Attribute(value=ast.Name(id="grad")):
            return "a gradient can only be passed to an op"
        case ast.Call(func=ast.Attribute() as method):
            return _for_method(tree, method, text, is_function)
        case ast.Call(keywords=[_, *_]):
            return "give the arguments without names; to reduce over a size, write a generator"
        case ast.Attribute(attr="shape"):
            return _SIZES
        case ast.Attribute(attr="inf"):
            return "write inf"
        case ast.Attribute(attr="mT", value=value):
            return f"write {_operand(value, text)}.T"
        case ast.UnaryOp(op=ast.Invert(), operand=operand):
            return f"for a bool, write (not {text(operand)})"
        case ast.Compare(ops=[ast.Is() | ast.IsNot() as test], left=left):
            return f"write {'not ' if isinstance(test, ast.Is) else ''}given({text(left)})"
        case ast.ListComp():
            return "leave out the brackets, as in sum(x[i] for i in bag)"
        case ast.Constant(value=str(word)) if word.lower().lstrip("+-") in ("inf", "infinity"):
            return f"write {'-inf' if word.startswith('-') else 'inf'}, with no float() or quotes"
    return ""


def _transposed(tree: ast.expr, text: Text) -> str:
    return text(tree.value) if isinstance(tree, ast.Attribute) else f"{_operand(tree, text)}.T"


def for_left_factor(tree: ast.BinOp, is_matrix: bool, before_row: bool, text: Text) -> str:
    """For a product whose left side is no row."""
    if is_matrix and before_row:
        return f"write {_operand(tree.right, text)} @ {_transposed(tree.left, text)}"
    if is_matrix:
        return "multiply one row at a time, as in x[i] @ w"
    return "a row leaves out the last size of a tensor; to scale by a number, use '*'"


def for_right_factor(tree: ast.BinOp, is_row: bool, text: Text) -> str:
    """For a product whose right side is no matrix."""
    if is_row:
        return f"for two rows, write dot({text(tree.left)}, {text(tree.right)})"
    return WHAT_A_MATRIX_IS


def for_widths(tree: ast.BinOp, fits_transposed: bool, text: Text) -> str:
    if fits_transposed:
        return f"write {_operand(tree.left, text)} @ {_transposed(tree.right, text)}"
    return "its first size must have the name of the row's width"


def for_slices(tree: ast.Subscript, parts: list[ast.expr], text: Text) -> str:
    """For an index that has a `:`, `...` or `None` among its parts."""
    if "None" in map(text, parts):
        return _SPREADS
    *leading, last = parts
    whole = text(last) in (":", "...")
    if whole and not any(isinstance(part, ast.Slice) for part in leading):
        row = (
            f"{text(tree.value)}[{', '.join(map(text, leading))}]" if leading else text(tree.value)
        )
        return f"a row leaves out its last index: write {row}"
    return f"loop over a range, as in sum({text(tree.value)}[j] for j in range(a, b))"


def for_range_as_index(tree: ast.Subscript, parts: list[ast.expr], at: int, text: Text) -> str:
    indices = ", ".join("j" if place == at else text(part) for place, part in enumerate(parts))
    return f"write a generator, as in sum({text(tree.value)}[{indices}] for j in {text(parts[at])})"


def for_bits(tree: ast.BinOp, bools: int, text: Text) -> str:
    """For an operation on bits whose operands are not both integers; `bools` of them are bools."""
    left, right = _operand(tree.left, text), _operand(tree.right, text)
    word = {ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "!="}.get(type(tree.op))
    if bools == 2 and word:
        return f"write ({left} {word} {right})"
    if bools and word:
        return f"write '{word}', between whole conditions"
    return f"write {left} ** {right}" if isinstance(tree.op, ast.BitXor) else ""
