"""How a target computes in integers: the forms that it has for a layer, what each costs, and what they demand.

A dialect that can be quantized has a module `gir.targets.DIALECT_integers`, with a function `scheme(profile)`.
"""

from __future__ import annotations

import enum
import importlib
import importlib.util
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from gir import dtypes
from gir.dtypes import DType
from gir.ops.indexing import Concat, Stack
from gir.ops.movement import Movement
from gir.ops.pooling import MaxPool
from gir.targets import Target, devices

if TYPE_CHECKING:
    from gir.ir.node import Node


class Form(enum.Enum):
    """How a node computes. The values are for reports."""

    FLOAT = "float"
    HALF = "16-bit floats"
    STORED = "int8 weights, widened on loading"
    WEIGHTS = "int8 weights"
    NIBBLES = "int4 weights"
    ROWS = "int8, a dynamic range for each row"
    DYNAMIC = "int8, a dynamic range"
    STATIC = "int8, a static range"
    INTEGER = "int8 from end to end"  # Its result is rounded too, and the next such node reads it as it is.


class Work(NamedTuple):
    """What a layer does in one run: in each group, a product of [rows, depth] by [depth, width]."""

    kind: Literal["product", "convolution", "table"]
    rows: float
    depth: int
    width: int
    groups: int = 1
    kernel: tuple[int, ...] = ()

    @property
    def weights(self) -> int:
        return self.groups * self.depth * self.width

    @property
    def flops(self) -> float:
        return 2 * self.rows * self.weights


class Scheme:
    """A target's answers to the quantizer. Times are in the time of one float operation of a large product."""

    name: ClassVar[str]
    is_the_runtimes: ClassVar[bool] = True  # The format's usual runtime computes this way, and can be the judge.
    activations: ClassVar[DType] = dtypes.int8
    is_symmetric: ClassVar[bool] = False  # Activations have a zero point of 0.
    integer_bias: ClassVar[bool] = True  # Beside a static range, a bias is an int32 in the units of the sums.
    pads_blocks: ClassVar[bool] = True  # The last block of a column may be short.
    # In a product with quantized weights alone, the runtime rounds the data to int8 in blocks of this size, or not.
    rounds_data_in_blocks: ClassVar[int] = 0
    has_blocks: ClassVar[bool] = True  # Weights may have a scale for each block of a column.
    has_operators: ClassVar[bool] = False  # Its files hold `Quantized` operators, which other runtimes make of QDQ.
    opsets: ClassVar[tuple[int, int]] = (0, 0)  # The first with a scale for each channel, and for each block.

    saturates = False  # The sum of two products with int8 weights may not fit; see `pair_limit`.
    element_time: float = 45  # To read and write one float.
    node_time: float = 2e5
    crossing_time: float = 60  # For each element that enters or leaves a run of `INTEGER` nodes.

    def layer_times(self, work: Work) -> dict[Form, float]:
        """The forms that a layer may take. Without `FLOAT` among them, it must be quantized."""
        raise NotImplementedError

    def other_times(self, node: Node, elements: float) -> dict[Form, float]:
        """The same for a node without weights, with so many elements in its largest tensor: `FLOAT` and `INTEGER`."""
        return {Form.FLOAT: 0 if node.op.keeps_bytes else self.node_time + elements * self.element_time}

    def pair_limit(self, work: Work) -> int | None:
        """The most that the weights 2i and 2i + 1 of a column may add up to, in a product with 8-bit data.

        A convolution's column lists the input channels for each position in the window.
        """
        return None

    def fixed_grid(self, node: Node) -> tuple[float, int] | None:
        """The scale and zero point that an `INTEGER` kernel dictates for its result, if any."""
        return None

    def keeps_grid(self, node: Node) -> bool:
        """Whether an `INTEGER` kernel's result has the scale and zero point of its first operand."""
        return isinstance(node.op, Movement | MaxPool) and not isinstance(node.op, Concat | Stack)

    def shares_grid(self, node: Node) -> bool:
        """Whether it needs all its operands to have those of its result."""
        return False

    def in_integers_alone(self) -> Scheme | None:
        """The same with no float form where there is an `INTEGER` one, if inputs and outputs can be quantized."""
        return None

    def entry_time(self, node: Node) -> float:
        """What an `INTEGER` node takes more for each element of its data, if that comes from a float node."""
        return 0

    # What the runtime's optimizer would do unasked. The quantizer puts an `AddN` in its way.

    def would_quantize_after(self, node: Node) -> bool:
        """Whether it would change this float node, if that read a `Dequantize`."""
        return False

    def would_quantize_before(self, node: Node) -> bool:
        """Likewise, if a `Quantize` read it."""
        return False

    def would_misfuse(self, node: Node) -> bool:
        """Whether it would fuse this Add into something slower."""
        return False


def scheme_for(target: Target) -> Scheme | None:
    name = f"gir.targets.{target.dialect}_integers"
    if importlib.util.find_spec(name) is None:
        return None
    scheme: Scheme = importlib.import_module(name).scheme(devices.load(target.device) if target.device else None)
    return scheme
