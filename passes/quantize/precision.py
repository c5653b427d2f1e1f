"""Computing in a 16-bit float type."""

from __future__ import annotations

from collections.abc import Collection, Container

import numpy as np

from gir import dtypes
from gir.dtypes import DType
from gir.errors import GirError, require
from gir.io.storage import SMALL
from gir.ir.model import Model
from gir.ir.node import Node, Value
from gir.ir.traversal import reach
from gir.ops import elementwise as ops
from gir.ops.base import Op
from gir.ops.cells import BothWays, Cells
from gir.ops.elementwise import Cast
from gir.ops.fake_quantization import RangeDequantize, Simulated
from gir.ops.indexing import Gather
from gir.ops.layers import Dense, Unpacked, unactivated
from gir.ops.quantization import Dequantize
from gir.ops.shapes import Reshaping, Transpose
from gir.ops.sources import Constant, Identity
from gir.passes.manager.context import Context
from gir.passes.manager.registry import graph_pass
from gir.passes.prune import remove_unneeded
from gir.passes.rules.algebra.casts import casts
from gir.passes.rules.cleanup.constants import bytes_freed, fold_within, might_fold
from gir.passes.rules.cleanup.duplicates import merge_duplicates
from gir.rewrite.edit import Edit
from gir.rewrite.patterns import Search
from gir.rewrite.rules import Rule

_SMALLEST_NORMAL = {"float16": 2.0**-14, "bfloat16": 2.0**-126}
_SMALLEST_TABLE = 1024  # A Gather from a constant with this many elements is an embedding, and leads.


@graph_pass(heeds=["dtype"])
def lower_precision(context: Context) -> None:
    """With `--dtype`, compute convolutions, matrix products and what safely follows them in float16 or bfloat16.

    Inputs and outputs stay float32. So do softmax, normalizations, sums, exponentials and powers, an operator with a
    constant outside the narrow type's range, one that computes an angle, and one that the target cannot run in that
    type. A format that widens its weights as it loads them, as TFLite does, gets only those in float16.
    """
    if context.options.dtype is not None:
        lower(context)


def lower(context: Context, kept: Collection[Node] = (), measured: Container[Node] = ()) -> None:
    """The `kept` nodes stay in float32. For the `measured` ones, it is known that tiny constants do no harm."""

    def lower_operator(b: Edit, node: Node, op: Op) -> list[Value] | None:
        return _lowered(b, node, op, node in measured)

    name, staying = context.options.dtype, _angles(context.model).union(kept)
    if Unpacked in context.model.dialect.emitters:
        return _store_halves(context, staying, measured)
    lowerable = Op.of(...).where(lambda x: (x.op.is_layer or x.op.safe_in_half) and x.node not in staying)
    context.rewrite(casts, merge_duplicates, Rule(lowerable, lower_operator))
    context.rewrite(Rule(Search(might_fold), narrow_weight))
    remove_unneeded(context.model)
    if not any(value.dtype.name == name for node in context.model.nodes() for value in node.outputs):
        context.note(f"nothing is computed in {name}: no convolution or matrix product here can run in it")


def is_layer(op: Op) -> bool:
    """With a bias or an activation within it, too."""
    op = unactivated(op)
    return op.is_layer or isinstance(op, Dense)


def _store_halves(context: Context, staying: Container[Node], measured: Container[Node]) -> None:
    if context.options.dtype != "float16":
        raise GirError(f"{context.model.dialect.title} has no {context.options.dtype} weights; use --dtype float16")

    def gains(reader: Node, x: Value) -> bool:
        if is_layer(reader.op):
            return x.rank > 1 or x.array().size >= _SMALLEST_TABLE
        op = unactivated(reader.op)
        return x.array().size >= _SMALLEST_TABLE and (op.safe_in_half or isinstance(op, Cells | BothWays))

    def store_half(b: Edit, node: Node) -> bool:
        x, readers = node.output, node.output.consumers
        require(x.tensor is not None and x.dtype is dtypes.float32 and readers and not x.pins, "it is no weight")
        require(all(reader not in staying and gains(reader, x) for reader in readers), "a reader needs it as it is")
        _require_range(x, dtypes.float16, all(reader in measured for reader in readers))
        b.redirect(x, b(Unpacked(Cast(dtypes.float32)), b(Cast(dtypes.float16), x)))
        return True

    context.rewrite(Rule(Constant.of(...), store_half))
    if not any(isinstance(node.op, Unpacked) and node.op.cast for node in context.model.nodes()):
        context.note("nothing is stored in float16: the model has no float32 weights that fit it")


def _angles(model: Model) -> set[Node]:
    """The nodes that compute a sine's operand, such as positions times frequencies. There the absolute error counts."""

    def floats(node: Node) -> list[Node]:
        return [x.node for x in node.operands if x is not None and x.dtype.is_float]

    angles = (x for node in model.nodes() if isinstance(node.op, ops.Sin | ops.Cos | ops.Tan) for x in floats(node))
    return set(reach(angles, lambda x: floats(x) if x.op.safe_in_half or isinstance(x.op, Cast | Identity) else ()))


def _lowered(b: Edit, node: Node, op: Op, may_underflow: bool) -> list[Value] | None:
    narrow = dtypes.named(b.options.dtype or "")
    floats = [x for x in node.operands if x is not None and x.dtype is dtypes.float32]
    if not floats or not node.pure:
        return None
    computed = [x for x in floats if x.tensor is None]
    is_lookup = isinstance(op, Gather) and not computed and floats[0].array().size >= _SMALLEST_TABLE
    if not (op.is_layer or is_lookup):  # Only those are worth casts. Others are lowered where their operands are.
        if not computed or any(_before_widening(x, narrow) is None for x in computed):
            return None
        require(not isinstance(op, ops.Mul) or node.operands[0] is not node.operands[1], "a square may overflow")
        require(not isinstance(op, ops.Div) or node.operands[1] not in computed, "a quotient may overflow")
    lowered = {x: _narrowed(b, x, narrow, may_underflow) for x in floats}
    results = b.results(op, *(lowered.get(x, x) for x in node.operands))
    return [ops.as_dtype(b, new, old.dtype) for old, new in zip(node.outputs, results, strict=False)]


def narrow_weight(b: Edit, node: Node) -> list[Value | None] | None:
    """Fold what `_narrowed` left open, unless that would store a weight twice."""
    return fold_within(b, node, bytes_freed(node)) if node.output.dtype.name == b.options.dtype else None


def _before_widening(x: Value, narrow: DType) -> Value | None:
    source = x.node.operands[0] if isinstance(x.op, Cast) and x.node.pure else None
    return source if source is not None and source.dtype is narrow else None


def _narrowed(b: Edit, x: Value, narrow: DType, may_underflow: bool) -> Value:
    require(not isinstance(x.op, Dequantize | Simulated | RangeDequantize), "it is part of a quantized computation")
    if isinstance(x.op, Transpose | Reshaping) and x.node.pure and _is_shared_weight(x.node.operands[0]):
        weight, *others = x.node.operands
        return _unfolded(b, x.op, _narrowed(b, weight, narrow, may_underflow), *others)
    if x.tensor is not None:
        _require_range(x, narrow, may_underflow)
    if _is_shared_weight(x):
        return _unfolded(b, Cast(narrow), x)
    return _before_widening(x, narrow) or b(Cast(narrow), x)


def _require_range(x: Value, narrow: DType, may_underflow: bool) -> None:
    peak = _largest_finite_magnitude(x)
    require(peak <= ops.finite_range(narrow)[1], "a constant would overflow")
    require(may_underflow or peak == 0 or peak >= _SMALLEST_NORMAL[narrow.name], "a constant would underflow")


def _is_shared_weight(x: Value) -> bool:
    return x.tensor is not None and x.tensor.nbytes >= SMALL and len(x.uses) > 1


def _unfolded(b: Edit, op: Op, *operands: Value | None) -> Value:
    built = b.dialect.emit(b, op, operands)
    return built if isinstance(built, Value) else built[0]


def _largest_finite_magnitude(x: Value) -> float:
    array = x.array()
    peak = max(array.max(initial=0), -array.min(initial=0))
    return float(peak if np.isfinite(peak) else np.abs(array[np.isfinite(array)]).max(initial=0))
