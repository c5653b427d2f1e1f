"""The interpreter as the quantizer uses it: quick rather than exact to the last bit, and in bounded memory."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from gir.errors import Decline
from gir.evaluate.interpreter import Interpreter, Result
from gir.ir.model import Model
from gir.ir.node import Node, Value
from gir.ir.tensor import Array
from gir.ops.base import Op, Opaque
from gir.ops.convolution import Conv
from gir.ops.elementwise import Cast, Erf, Gelu, Pow
from gir.ops.layers import unactivated
from gir.ops.linalg import MatMul
from gir.ops.quantization import Dequantize, IntegerProduct, Quantize
from gir.ops.quantized import Quantized
from gir.ops.shapes import Transpose

Feeds: TypeAlias = Mapping[str, Array]
Foreign: TypeAlias = Callable[[Node, list[Any], Decline], list[Any]]  # Runs a node that the interpreter cannot.

_WORTH_THREADS = 1 << 17  # Elements.
_ABREAST_BYTES = 100 << 20
_MOST_ABREAST = 8
_LIVE_TENSORS = 4  # About so many of the largest are alive at once.


class Runner(Interpreter):
    def __init__(self, model: Model, foreign: Foreign | None = None, rounds_data_in_blocks: int = 0) -> None:
        """`rounds_data_in_blocks` is the `Scheme`'s, to give the answers that the runtime gives."""
        super().__init__()
        self.model, self._foreign, self._block = model, foreign, rounds_data_in_blocks
        self.runs = 0
        self._largest = 0  # The bytes of the largest tensor of a run.

    def answers(self, samples: Iterable[Feeds]) -> Iterator[list[Any]]:
        """The outputs for each sample. The first runs alone, to show how many fit in memory together."""
        graph, waiting, count = self.model.graph, iter(samples), 1
        while group := list(islice(waiting, count)):
            feeds = [{graph.value(name): array for name, array in sample.items()} for sample in group]
            for part in [feeds] if all(each.keys() == feeds[0].keys() for each in feeds) else zip(feeds):
                yield from self.run(graph, part, outputs_of(self.model))
            self.runs += len(group)
            fitting = max(1, _ABREAST_BYTES // max(1, _LIVE_TENSORS * self._largest))
            count = min(_MOST_ABREAST, 1 << fitting.bit_length() - 1)

    def step(self, node: Node, operands: list[list[Any]]) -> list[list[Any]]:
        op = node.op
        if op.is_layer and len(operands[0]) > 1 and not (w := operands[0][1]).flags.aligned:
            aligned = w.copy()  # BLAS needs that, and numpy would do it for each run.
            operands = [[aligned if x is w else x for x in arrays] for arrays in operands]
        if isinstance(op, IntegerProduct) and op.product == MatMul() and all(x[1] is operands[0][1] for x in operands):
            return self._integer_products([[*arrays, None, None][:4] for arrays in operands])
        if self._block and isinstance(op, MatMul) and _has_quantized_weights_alone(node):
            return self.each(lambda x: self.evaluate(node, [_rounded_in_blocks(x[0], self._block), x[1]]), operands)
        if isinstance(op, Quantized) and op.operands[0] is None and node.operands[0].dtype.is_float:
            return self.each(lambda x: self.evaluate(node, [_rounded_as_hybrid(op, x[0]), *x[1:]]), operands)
        results = super().step(node, operands)
        if not isinstance(op, Dequantize | Transpose | Cast) and results[0]:  # Those may be of weights.
            self._largest = max(self._largest, getattr(results[0][0], "nbytes", 0))
        return results

    def each(self, function: Callable[[list[Any]], Result], operands: list[list[Any]]) -> list[Result]:
        if len(operands) > 1 and any(getattr(x, "size", 0) > _WORTH_THREADS for x in operands[0]):
            return list(threads().map(function, operands))
        return super().each(function, operands)

    def _integer_products(self, operands: list[list[Any]]) -> list[list[Any]]:
        """In float32, which rounds only sums above 2 ** 24, and with the weights widened once."""
        w = _centred(operands[0][1], operands[0][3])
        return self.each(lambda x: [MatMul().evaluate(_centred(x[0], x[2]), w).astype(np.int32)], operands)

    def evaluate(self, node: Node, arrays: list[Any]) -> list[Any]:
        try:
            result = quickly(node.op, arrays)
            return super().evaluate(node, arrays) if result is None else [result]
        except Decline as reason:
            if self._foreign is None or not (isinstance(node.op, Opaque) or node.operands == tuple(node.inputs)):
                raise
            return self._foreign(node, arrays, reason)


def outputs_of(model: Model) -> list[Value]:
    return [pin.target for pin in model.declared_outputs() if isinstance(pin.target, Value)]


def quickly(op: Op, arrays: Sequence[Any]) -> Array | None:
    """The result to about 1e-4, for the operators whose own evaluators would take most of the time."""
    if type(op) not in _QUICK or arrays[0].ndim == 0:
        return None
    with np.errstate(all="ignore"):
        return _QUICK[type(op)](op, *arrays)


def _erf(op: Op, x: Array) -> Array | None:
    if x.dtype != np.float32:
        return None
    x = np.clip(x, -4, 4)
    square = x * x
    y = square * np.float32(-0.00178648)
    y += np.float32(0.10407937)
    y *= square
    y += np.float32(1.12814323)
    y *= x
    np.tanh(y, out=y)
    return np.asarray(y)


def _gelu(op: Gelu, x: Array) -> Array | None:
    y = None if op.approximate else _erf(op, x * np.float32(math.sqrt(0.5)))
    if y is not None:
        y += 1
        y *= x
        y *= 0.5
    return y


def _power(op: Op, x: Array, exponent: Array) -> Array | None:
    if x.dtype != np.float32 or exponent.shape not in ((), (1,)) or exponent.item() not in (2, 3):
        return None
    return x * x if exponent.item() == 2 else x * x * x


def _quantize(op: Quantize, x: Array, scale: Array, zero: Array | None = None) -> Array | None:
    if x.dtype != np.float32 or scale.shape or not op.dtype.is_integer or op.dtype.bits != 8:
        return None
    y, limits = x / scale, np.iinfo(op.dtype.numpy)
    np.rint(y, out=y)
    if zero:
        y += zero
    return np.clip(y, limits.min, limits.max, out=y).astype(op.dtype.numpy)


def _dequantize(op: Dequantize, x: Array, scale: Array, zero: Array | None = None) -> Array | None:
    if x.ndim != 2 or op.axis or not op.block or len(x) % op.block or scale.dtype != np.float32:
        return None
    y = (x.view(np.uint8) if x.dtype.name == "uint4" else x).reshape(len(scale), op.block, -1).astype(np.float32)
    if zero is not None:
        y -= zero.astype(np.float32)[:, None]
    y *= scale[:, None]
    return y.reshape(x.shape)


_QUICK: dict[type[Op], Callable[..., Array | None]] = {
    Erf: _erf,
    Gelu: _gelu,
    Pow: _power,
    Quantize: _quantize,
    Dequantize: _dequantize,
}


def _centred(levels: Array, zero: Array | None) -> Array:
    return levels.astype(np.float32) if zero is None else np.subtract(levels, zero, dtype=np.float32)


@cache
def threads() -> ThreadPoolExecutor:
    """Just one if BLAS has threads of its own, since the two kinds would wait for each other."""
    is_serial = os.environ.get("OPENBLAS_NUM_THREADS", os.environ.get("OMP_NUM_THREADS")) == "1"
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_ABREAST) if is_serial else 1, "gir")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=threads.cache_clear)


def _has_quantized_weights_alone(node: Node) -> bool:
    x, w = node.operands
    return (
        isinstance(w.op, Dequantize)
        and not isinstance(x.op, Dequantize)
        and w.dtype.bits == 32
        and len(w.shape or ()) == 2
    )


def _rounded_in_blocks(x: Array, block: int) -> Array:
    depth = x.shape[-1]
    blocks = np.pad(x.reshape(-1, depth), [(0, 0), (0, -depth % block)]).reshape(-1, block)
    steps = np.maximum(np.abs(blocks).max(1, keepdims=True, initial=0) / 127, np.finfo(np.float32).tiny)
    rounded: Array = (np.rint(blocks / steps) * steps).reshape(-1, depth + -depth % block)[:, :depth].reshape(x.shape)
    return rounded


def _rounded_as_hybrid(op: Quantized, x: Array) -> Array:
    """To 256 levels over the range of each image, or else of each row."""
    is_convolution = isinstance(unactivated(op.op), Conv)
    axes = tuple(range(1, x.ndim)) if is_convolution else -1
    span = x.max(axes, keepdims=True, initial=0) - x.min(axes, keepdims=True, initial=0)
    steps = np.maximum(span / 255, np.finfo(np.float32).tiny)
    rounded: Array = np.rint(x / steps) * steps
    return rounded
