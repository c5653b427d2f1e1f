"""The layers of a model, each seen as matrices of weights: [groups, depth, width]."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import Literal

import numpy as np

from gir import dtypes
from gir.errors import Decline, known, require
from gir.evaluate import folding
from gir.ir.model import Model
from gir.ir.node import Node, Value
from gir.ir.tensor import Array, Tensor, contiguous
from gir.ops.convolution import BiasAdd, Conv, Weights
from gir.ops.elementwise import Add, Cast
from gir.ops.fake_quantization import RangeDequantize, Simulated
from gir.ops.indexing import Gather
from gir.ops.linalg import Gemm, Product
from gir.ops.quantization import Dequantize, IntegerProduct, QuantizedProduct
from gir.ops.shapes import Transpose, inverse
from gir.targets.integers import Work

_SMALLEST_TABLE = (64, 8)  # In a smaller one there is nothing to gain, and each row's error meets too many tokens.
_REALS = (dtypes.float32, dtypes.float16, dtypes.bfloat16)


class Layer:
    """A node that multiplies data by constant weights, or looks rows up in them, with the bias that follows it."""

    kind: Literal["product", "convolution", "table"]
    axis = -1  # Where the channels of its data and of its result lie, from the end.
    output_axis = 1  # Of its quantized weights.
    groups = 1
    kernel: tuple[int, ...] = ()
    is_transposed, alpha = False, 1.0  # Of the weights as its operator reads them, to give the matrix.
    depth: int
    width: int

    def __init__(self, node: Node, data: int, weights: int) -> None:
        self.node, self.data, self.position = node, node.operands[data], weights
        self.adder: Node | None = None  # A node of its own that adds the bias.
        require(node.output.dtype in _REALS, f"it computes in {node.output.dtype}")
        require(not self.stored.problem, "its weights cannot be read")
        self.shape = known(node.operands[weights].type.static_shape, "the shape of its weights")
        require(self.stored.size, "it has no weights")

    @property
    def result(self) -> Value:
        return (self.adder or self.node).output

    @property
    def inputs(self) -> int:
        """The channels of its data."""
        return self.groups * self.depth // math.prod(self.kernel)

    @property
    def outputs(self) -> int:
        return self.depth if self.kind == "table" else self.groups * self.width

    @property
    def takes_bias(self) -> bool:
        """Whether a bias costs it nothing."""
        return self.kind == "convolution" or self.bias_value is not None

    @property
    def source(self) -> Value:
        """The constant that holds the weights, perhaps transposed or in a narrower type."""
        return _chain(self.node.operands[self.position])[-1]

    @property
    def stored(self) -> Tensor:
        return known(self.source.tensor, "its weights")

    @property
    def is_shared(self) -> bool:
        return any(len(value.uses) > 1 or value.pins for value in _chain(self.node.operands[self.position]))

    @property
    def identity(self) -> Hashable:
        """Layers with the same have the same `matrices`."""
        turns = sum(isinstance(x.op, Transpose) for x in _chain(self.node.operands[self.position])[:-1])
        return self.source, (turns + self.is_transposed) % 2, self.alpha, self.groups

    @property
    def bias_value(self) -> Value | None:
        if self.adder is not None:
            return next(x for x in self.adder.operands if x is not self.node.output)  # type: ignore[no-any-return]
        return self.node.operands[2] if len(self.node.operands) > 2 else None

    @property
    def patches(self) -> Hashable:
        """Layers with the same multiply the same rows."""
        return self.data if self.kind == "product" else self.node

    def weights(self) -> Array:
        """As its operator reads them."""
        *steps, source = _chain(self.node.operands[self.position])
        array = source.array()
        for value in reversed(steps):
            array = folding.evaluate(value.op, [array], [value.type])[0]
        return array

    def matrices(self) -> Array:
        raise NotImplementedError

    def bias(self) -> Array | None:
        value = self.bias_value
        return None if value is None else np.broadcast_to(value.array().astype(np.float32).reshape(-1), self.outputs)

    def rows(self, x: Array, most: int, rng: np.random.Generator) -> Array:
        """Some of the rows that it multiplies: [rows, groups * depth]."""
        x = x.reshape(-1, self.depth)
        return x if len(x) <= most else x[rng.choice(len(x), most, replace=False)]

    def work(self, rows: float) -> Work:
        return Work(self.kind, rows, self.depth, self.width, self.groups, self.kernel)

    def _find_adder(self) -> None:
        if len(self.node.operands) > 2 and self.node.operands[2] is not None:
            require(self._is_bias(self.node.operands[2], -1), "its bias is not a constant for each channel")
        elif self.node.output.used_once and (reader := self.node.output.consumers[0]).graph is self.node.graph:
            others = [x for x in reader.operands if x is not self.node.output]
            if isinstance(reader.op, BiasAdd) and reader.op.channels_last == (self.axis == -1):
                self.adder = reader if reader.operands[1].tensor is not None else None
            elif isinstance(reader.op, Add) and self._is_bias(others[0], self.axis):
                self.adder = reader if others[0].rank <= len(self.node.output.shape or (1,)) else None

    def _is_bias(self, value: Value, axis: int) -> bool:
        tensor = value.tensor
        if tensor is None or tensor.size == 1:
            return tensor is not None
        return len(tensor.shape) >= -axis and tensor.shape[axis] == tensor.size == self.outputs


class Dense(Layer):
    kind = "product"
    beta = 1.0

    def __init__(self, node: Node, op: Product) -> None:
        super().__init__(node, 0, 1)
        require(len(self.shape) == 2, "its weights are not one matrix")
        require(not op.transpose_a, "its data is transposed")
        self.is_transposed = op.transpose_b
        self.depth, self.width = self.shape[:: -1 if op.transpose_b else 1]
        if isinstance(op, Gemm):
            self.alpha, self.beta = op.alpha, op.beta
        self._find_adder()

    def matrices(self) -> Array:
        w = self.weights().astype(np.float32, copy=False)
        w = w if self.alpha == 1 else w * np.float32(self.alpha)
        return (w.T if self.is_transposed else w)[None]

    def bias(self) -> Array | None:
        bias = super().bias()
        return bias if bias is None or self.adder else bias * np.float32(self.beta)


class Convolution(Layer):
    """A column lists the input channels of its group for each position in the window."""

    kind = "convolution"

    def __init__(self, node: Node, op: Conv) -> None:
        super().__init__(node, 0, 1)
        self.op, self.axis = op, -1 if op.channels_last else 1 - op.rank
        self._order = op.weights.axes(op.rank)
        self.output_axis = self._order.index(0)
        outputs, inputs, self.kernel = op.filter_dims(self.shape)
        self.groups = self.shape[-2] if op.weights is Weights.HWIM else op.groups
        self.depth, self.width = inputs * math.prod(self.kernel), outputs // self.groups
        self._find_adder()

    @property
    def patches(self) -> Hashable:
        return self.data, self.op, self.kernel

    def matrices(self) -> Array:
        w = self.weights().astype(np.float32, copy=False)
        if self.op.weights is not Weights.HWIM:
            w = np.moveaxis(w.transpose(inverse(self._order)), 1, -1)
            return w.reshape(self.groups, self.width, self.depth).swapaxes(1, 2)
        return w.reshape(self.depth, self.groups, self.width).swapaxes(0, 1)

    def as_filter(self, matrices: Array) -> Array:
        """The reverse of `matrices`. Weights that were HWIM come back as HWIO."""
        w = matrices.swapaxes(0, 1).reshape(*self.kernel, -1, self.outputs)
        return contiguous(np.moveaxis(w, (-1, -2), (0, 1)).transpose(self._order))

    def rows(self, x: Array, most: int, rng: np.random.Generator) -> Array:
        windows = [self.op.channels_to_end(window) for window in self.op.windows(x, self.kernel)]
        count = math.prod(places := windows[0].shape[:-1])
        chosen = np.unravel_index(np.sort(rng.choice(count, min(most, count), replace=False)), places)
        patches = np.stack([window[chosen] for window in windows], 1)
        return patches.reshape(*patches.shape[:2], self.groups, -1).swapaxes(1, 2).reshape(len(patches), -1)


class Table(Layer):
    """Each row of the table is a column of the matrix, as it is for a product that shares the weights."""

    kind = "table"
    is_transposed = True

    def __init__(self, node: Node) -> None:
        super().__init__(node, 1, 0)
        self.width, self.depth = self.shape

    def matrices(self) -> Array:
        return self.weights().astype(np.float32, copy=False).T[None]


def _chain(weights: Value) -> list[Value]:
    """The weights, and what they are made from, up to a constant."""
    chain = [weights]
    while (x := chain[-1]).tensor is None:
        require(not isinstance(x.op, Dequantize | Simulated | RangeDequantize), "it is quantized already")
        require(not (x.node.operands and x.node.output in x.node.graph.inputs), "callers may override its weights")
        require(isinstance(x.op, Transpose | Cast) and x.node.operands[0].dtype in _REALS, "it has no constant weights")
        chain.append(x.node.operands[0])
    return chain


def _is_lookup(node: Node) -> bool:
    op = node.op
    if not isinstance(op, Gather) or op.batch_dims or op.axis not in (0, -2) or not node.output.dtype.is_float:
        return False
    table, shape = node.operands[0], node.operands[0].type.static_shape or ()
    is_large = len(shape) == 2 and all(size >= least for size, least in zip(shape, _SMALLEST_TABLE, strict=True))
    return is_large and (table.tensor is not None or isinstance(table.op, Transpose | Cast))


def find_layers(model: Model) -> Iterator[tuple[Node, Layer | str]]:
    """Each node that may have weights, in running order, with its `Layer` or the reason why it cannot be quantized."""
    for node in (node for graph in model.graph.walk() for node in graph.sorted()):
        op = node.op
        try:
            if _is_lookup(node):
                yield node, Table(node)
            elif isinstance(op, IntegerProduct | QuantizedProduct):
                yield node, "it is quantized already"
            elif op.is_layer and node.output.dtype.is_float and any(map(_may_be_weights, node.operands[:2])):
                require(any(map(_may_be_weights, node.operands[1:2])), "its weights are its left operand")
                if not isinstance(op, Conv | Product):
                    raise Decline(f"there is no integer form of a {node.op_type}")
                yield node, Dense(node, op) if isinstance(op, Product) else Convolution(node, op)
        except Decline as reason:
            yield node, str(reason)


def _may_be_weights(x: Value) -> bool:
    """Whether it owes nothing to an input, as far as a short look tells."""
    while x.tensor is None and isinstance(x.op, Transpose | Cast | Dequantize | Simulated | RangeDequantize):
        x = x.node.operands[0]
    return x.tensor is not None or (x in x.node.graph.inputs and bool(x.node.operands))
