"""Recurrent layers, with ONNX's operands and order of gates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from gir import dtypes, sizes
from gir.errors import require
from gir.ir.types import Type, require_equal, unknown_shape
from gir.ops import elementwise, vectors
from gir.ops.base import Lane, Op, Types
from gir.ops.control import Repeat, Trip
from gir.ops.decomposed import Decomposed
from gir.ops.elementwise import Add, Clip, Greater, Less, Mul, Sub, Where
from gir.ops.indexing import Gather, Split, Stack
from gir.ops.linalg import MatMul
from gir.ops.shapes import Fill, Squeeze, Transpose, Unsqueeze
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

# From one step's projected input and the state, to the next state. The hidden state is first.
Cell: TypeAlias = "Callable[[Builder, Value, Sequence[Value]], list[Value]]"

_ACTIVATION_NAMES = "Relu Tanh Sigmoid LeakyRelu ThresholdedRelu HardSigmoid Elu Softsign Softplus"
# What a gate may have, beside Identity.
ACTIVATIONS: tuple[type[Op], ...] = tuple(getattr(elementwise, name) for name in _ACTIVATION_NAMES.split())


class Stepwise(Decomposed):
    """Its decomposition, which may loop, is also its evaluator."""

    def evaluate(self, *arrays: Any, **_: Any) -> Any:
        require(all(array is None or array.size for array in arrays), "its input is empty")
        return super().evaluate(*arrays)


class Recurrent(Stepwise):
    """Operands: x, the input and recurrent weights; then, each optional, the biases, the sequences' lengths, the first
    state and any peepholes. The results are the hidden state at every step, and the last state, which is zeros after
    no steps."""

    hidden: int
    backward: tuple[bool, ...]  # An entry for each direction.
    activations: tuple[tuple[Op, ...], ...]  # Likewise.
    clip: float | None = None  # Bounds what goes into the gates' activations.
    batch_first: bool = False

    gates: ClassVar[int]
    states: ClassVar[int] = 1

    def cell(
        self, b: Builder, activations: Sequence[Op], r: Value, bias: Value | None, peepholes: Value | None
    ) -> Cell:
        """`r` has a column for each gate unit, and `bias` is the part that `folded_bias` left."""
        raise NotImplementedError

    def folded_bias(self, b: Builder, of_input: Value, of_state: Value) -> tuple[Value, Value | None]:
        """The bias that can be added to all steps' inputs at once, and any that the cell must add."""
        return b(Add, of_input, of_state), None

    def infer(self, x: Value, *others: Value | None) -> Types:
        first, second, _ = x.shape or unknown_shape(3)
        count = len(self.backward)
        if self.batch_first:
            shapes = [(first, second, count, self.hidden), *[(first, count, self.hidden)] * self.states]
        else:
            shapes = [(first, count, second, self.hidden), *[(count, second, self.hidden)] * self.states]
        return [Type(x.dtype, shape) for shape in shapes]

    def check(self, x: Value, *others: Value | None) -> None:
        for state in others[4 : 4 + self.states]:
            if state is not None and state.rank == x.rank == 3:
                axis = 0 if self.batch_first else 1
                require_equal(state.dims[axis], x.dims[axis], "its state and its input must have one batch size")

    def flops(self, result: Value, x: Value, *others: Value | None) -> Dim:
        return 2 * sizes.product(x.dims[:2]) * len(self.backward) * self.gates * self.hidden * (x.dims[2] + self.hidden)

    def decompose(self, b: Builder, x: Value, *others: Value | None) -> list[Value]:
        w, r, bias, lengths, *rest = list(others) + [None] * 7
        first, peepholes = rest[: self.states], rest[self.states]
        if self.batch_first:
            x = b(Transpose((1, 0, 2)), x)
        state_axis = int(self.batch_first)
        runs = []
        for direction, backward in enumerate(self.backward):

            def own(value: Value | None, axis: int = 0, direction: int = direction) -> Any:
                if value is None or len(self.backward) == 1:
                    return value and b(Squeeze((axis,)), value)
                return b(Gather(axis), value, b.constant(direction))

            projected, cell_bias = b(MatMul, x, b(Transpose((1, 0)), own(w))), None
            if bias is not None:
                shared, cell_bias = self.folded_bias(b, *b.results(Split(0, 2, even=True), own(bias)))
                projected = b(Add, projected, shared)
            cell = self.cell(b, self.activations[direction], b(Transpose((1, 0)), own(r)), cell_bias, own(peepholes))
            state = [own(value, state_axis) or self._zeros(b, x) for value in first]
            runs.append(self._run(b, cell, projected, state, lengths, backward))
        if lengths is None and any(first) and not (x.shape and sizes.differ(x.shape[0], 0)):
            has_steps = b(Greater, vectors.size_of(b, x, 0), 0)
            runs = [[steps, *(b(Where, has_steps, value, 0) for value in last)] for steps, *last in runs]
        steps, *last = zip(*runs, strict=True)
        y = b(Stack(1), *steps)
        return [b(Transpose((2, 0, 1, 3)), y) if self.batch_first else y, *(b(Stack(state_axis), *s) for s in last)]

    def _zeros(self, b: Builder, x: Value) -> Value:
        return b(Fill, vectors.vector(b, vectors.size_of(b, x, 1), self.hidden), b.constant(0, x.dtype))

    def _run(
        self, b: Builder, cell: Cell, projected: Value, state: list[Value], lengths: Value | None, backward: bool
    ) -> list[Value]:
        """One direction: the hidden state at every step, then the last state."""
        count = vectors.size_of(b, projected, 0)
        ends = lengths and b(Unsqueeze((1,)), vectors.cast(b, lengths, dtypes.int64))

        def step(b: Builder, index: Value, before: Sequence[Value]) -> Trip:
            time = b(Sub, b(Sub, count, 1), index) if backward else index
            after = cell(b, b(Gather(0), projected, time), before)
            if ends is None:
                return Trip(after, after[:1])
            within = b(Less, time, ends)
            kept = [b(Where, within, new, old) for new, old in zip(after, before, strict=True)]
            return Trip(kept, [b(Where, within, after[0], 0)])

        if projected.shape and projected.shape[0] == 1:
            only = step(b, b.constant(0), state)
            last, steps = list(only.carried), b(Unsqueeze((0,)), only.gathered[0])
        else:
            kind = Type(projected.dtype, (projected.shape[1] if projected.shape else sizes.unknown(), self.hidden))
            *last, steps = b.results(Repeat(step, (kind,) * len(state)), count, None, *state)
            steps = vectors.take(b, steps, 0, step=-1) if backward else steps
        if ends is not None:
            last = [b(Where, b(Greater, ends, 0), value, 0) for value in last]
        return [steps, *last]

    def gate(self, b: Builder, activation: Op, x: Value) -> Value:
        return b(activation, x if self.clip is None else b(Clip, x, -self.clip, self.clip))

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        axis = 0 if self.batch_first else 1
        states = (axis,) * self.states
        return [Lane((axis, None, None, None, 0, *states), (2 * axis, *states))]


class RNN(Recurrent):
    gates = 1

    def cell(
        self, b: Builder, activations: Sequence[Op], r: Value, bias: Value | None, peepholes: Value | None
    ) -> Cell:
        return lambda b, x, state: [self.gate(b, activations[0], b(Add, x, b(MatMul, state[0], r)))]


class GRU(Recurrent):
    """The gates are update, reset and candidate."""

    resets_product: bool = False  # Whether the reset gate scales the state's product and bias, rather than the state.

    gates = 3

    def folded_bias(self, b: Builder, of_input: Value, of_state: Value) -> tuple[Value, Value | None]:
        return (of_input, of_state) if self.resets_product else super().folded_bias(b, of_input, of_state)

    def cell(
        self, b: Builder, activations: Sequence[Op], r: Value, bias: Value | None, peepholes: Value | None
    ) -> Cell:
        f, g = activations

        def parts(b: Builder, x: Value) -> list[Value]:
            return b.results(Split(1, 2), x, [2 * self.hidden, self.hidden])

        weights = [r] if self.resets_product else parts(b, r)

        def step(b: Builder, x: Value, state: Sequence[Value]) -> list[Value]:
            (h,), (x_gates, x_new) = state, parts(b, x)
            product = b(MatMul, h, weights[0])
            h_gates, h_new = (
                parts(b, b(Add, product, bias) if bias else product) if self.resets_product else (product, h)
            )
            update, reset = b.results(Split(1, 2, even=True), self.gate(b, f, b(Add, x_gates, h_gates)))
            h_new = b(Mul, reset, h_new)
            new = self.gate(b, g, b(Add, x_new, h_new if self.resets_product else b(MatMul, h_new, weights[1])))
            return [b(Add, b(Mul, b(Sub, 1, update), new), b(Mul, update, h))]

        return step


class LSTM(Recurrent):
    """The gates are input, output, forget and candidate. The state is hidden and cell."""

    couples_gates: bool = False  # Whether the forget gate is one minus the input gate.
    needs_last_cell: bool = True  # Otherwise an emitter may leave that result out.

    gates = 4
    states = 2

    def cell(
        self, b: Builder, activations: Sequence[Op], r: Value, bias: Value | None, peepholes: Value | None
    ) -> Cell:
        f, g, h = activations
        peeps = b.results(Split(0, 3, even=True), peepholes) if peepholes else []

        def step(b: Builder, x: Value, state: Sequence[Value]) -> list[Value]:
            sums = b.results(Split(1, 4, even=True), b(Add, x, b(MatMul, state[0], r)))

            def opening(index: int, cell: Value) -> Value:
                return self.gate(b, f, b(Add, sums[index], b(Mul, peeps[index], cell)) if peeps else sums[index])

            entering = opening(0, state[1])
            staying = b(Sub, 1, entering) if self.couples_gates else opening(2, state[1])
            cell = b(Add, b(Mul, staying, state[1]), b(Mul, entering, self.gate(b, g, sums[3])))
            return [b(Mul, opening(1, cell), b(h, cell)), cell]

        return step
