"""Building nodes aside from a graph, from neutral operators or native ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gir import dtypes
from gir.dtypes import DType
from gir.errors import Decline, require
from gir.evaluate import folding
from gir.ir import inference
from gir.ir.graph import Graph, graphs_in
from gir.ir.node import Node, Value, literal
from gir.ir.tensor import Tensor
from gir.ir.types import Type
from gir.ops.base import Effect, Op, Values
from gir.options import Options
from gir.targets import Target
from gir.targets.kernels import Kernels

_DEFAULT_OPTIONS = Options()
_MAX_REBUILT = 12
_MAX_DEPTH = 24  # Of operators spelled in terms of others, which may go round in circles for an odd element type.


class Builder:
    """Call it with a neutral operator and operands to get the result: `b(Mul, x, 0.5)`, `b(Transpose((1, 0)), w)`.

    An operand may be a `Value`, None, or plain data. A Python number takes the element type of the first `Value`
    beside it; a list of ints is int64. Operators on constants are folded on the spot. Where the target lacks an
    operator the call declines, unless `lowering` allows it to be spelled out in others.
    """

    def __init__(
        self, graph: Graph, lowering: bool = False, root: Node | None = None, options: Options = _DEFAULT_OPTIONS
    ) -> None:
        self.graph = graph
        self.root: Node = root  # type: ignore[assignment]  # The node that is being rewritten, if there is one.
        self.options = options
        self.model = graph.model
        self.dialect = graph.dialect
        self.lowering = lowering
        self.device = root.device if root else ""
        self.pending: list[Node] = []  # In the order they were made, which is one they can run in.
        self._constants: dict[Value, Value] = {}
        self._depth = 0

    @property
    def opset(self) -> int:
        return self.model.opsets.get("", 0)

    @property
    def target(self) -> Target:
        """What the model is bound for. The nodes built here are of the dialect that it has now."""
        return Target.of(self.model, self.options)

    def __call__(self, op: Op | type[Op], *operands: Any) -> Value:
        return self.results(op, *operands)[0]

    def results(self, op: Op | type[Op], *operands: Any) -> list[Value]:
        """Like a call, for an operator with any number of results."""
        op = op() if isinstance(op, type) else op
        values = self.as_values(operands)
        if values and op.effects() is Effect.PURE and all(v is None or v.tensor is not None for v in values):
            try:
                types = op.infer(*values)
                room = folding.GROWTH_ALLOWANCE + sum(v.tensor.stored_bytes for v in values if v and v.tensor)
                tensors = folding.fold(op, values, [types] if isinstance(types, Type) else types, room)
                return [literal(tensor) for tensor in tensors]
            except Decline:
                pass
        built = self._emit(op, values)
        return [built] if isinstance(built, Value) else list(built)

    def _emit(self, op: Op, operands: list[Value | None]) -> Values:
        require(self._depth < _MAX_DEPTH, "the target has none of the operators that it could be spelled with")
        self._depth += 1
        try:
            return self.dialect.emit(self, op, operands)
        except Decline as reason:
            if not self.lowering:
                raise
            return self._spell_out(op, operands, reason)
        finally:
            self._depth -= 1

    def _spell_out(self, op: Op, operands: list[Value | None], reason: Decline) -> Values:
        applies, resort = self.dialect.resorts.get(type(op), (None, None))
        try:
            if type(op).decompose is Op.decompose:
                raise reason
            return op.decompose(self, *operands)
        except Decline:
            if applies is None or resort is None or not applies(self):
                raise
            return resort(self, op, *operands)

    def as_values(self, operands: Sequence[Any]) -> list[Value | None]:
        values = []
        for operand in operands:
            if type(operand) in (int, float):
                beside = (other.dtype for other in operands if isinstance(other, Value))
                operand = self.constant(operand, next((d for d in beside if d is not dtypes.bool_), None))
            values.append(operand if operand is None or isinstance(operand, Value) else self.constant(operand))
        return values

    def constant(self, data: Any, dtype: DType | None = None) -> Value:
        """A constant from a `Tensor`, an array, a number or a list. It becomes a node only if something reads it."""
        if isinstance(data, Tensor):
            return literal(data)
        if dtype is None and isinstance(data, list | tuple) and not data:
            dtype = dtypes.int64
        require(dtype is not dtypes.unknown, "the element type is not known")
        try:
            return literal(Tensor.of(data, dtype))
        except OverflowError as error:
            raise Decline(f"a constant does not fit {dtype}") from error

    def native(self, op_type: str, *inputs: Any, **attrs: Any) -> Value:
        """A node of the target's own, with one result. Declines if the target cannot run it on these operands."""
        return self.native_node(op_type, inputs, attrs).output

    def native_node(
        self, op_type: str, inputs: Sequence[Any], attrs: Mapping[str, Any], outputs: int = 1, domain: str = ""
    ) -> Node:
        """A node of the target's own. Attributes that are None are left out, and those that follow from the operands
        are filled in. `outputs` counts only where the operator's signature leaves that open."""
        values = [value and self.adopt(value) for value in self.as_values(inputs)]
        given = {name: plain_attr(value) for name, value in attrs.items() if value is not None}
        node = self.dialect.make_node(self.graph, op_type, domain, values, given, outputs)
        node.subgraphs = graphs_in(given)
        node.graph = self.graph
        self.dialect.check(node)
        kernels = self.dialect.kernels
        if op_type in kernels.needs and self.target.dialect == self.dialect.name:
            self._require_elements(node, kernels)
        for limit in kernels.limits_on(node) if op_type in kernels.limits else ():
            if not (limit.runs and (old := self.forerunner(node)) and limit in kernels.limits_on(old)):
                require(self.lowering and limit.name in self.dialect.workarounds, limit.reason)
                return self.dialect.workarounds[limit.name](self, node).node
        return self.stage(node)

    def _require_elements(self, node: Node, kernels: Kernels) -> None:
        """A new node must run on all inputs on which the model did. A conversion may have no other to choose."""
        behind = [*filter(None, [self.root]), *(value.node for value in node.inputs if value is not None)]
        for need in kernels.needs[node.op_type]:
            was_requested = need.on_request and (self.options.opset or self.options.fast_math)
            if not (was_requested or (self.lowering and not need.is_shortcut)):
                may_be_empty = kernels.may_be_empty(need.sizes(node), behind)
                hint = f"; {'--opset or ' * self.dialect.has_opsets}--fast-math accepts that" * need.on_request
                require(not may_be_empty, f"{kernels.runtime}'s {node.op_type} refuses empty tensors{hint}")

    def forerunner(self, node: Node) -> Node | None:
        """The old node that a new one rebuilds: the nearest of its type that goes with the root."""
        going = [self.root] if self.root else []
        for old in going:
            if old.op_type == node.op_type:
                return old
            if len(going) < _MAX_REBUILT:
                going += [v.node for v in old.inputs[:4] if v and len(v.uses) == 1 and v.node.inputs]
        return None

    def input(self, kind: Type, default: Tensor | None = None) -> Value:
        """A new input of the graph."""
        node = self.dialect.make_input(self.graph, kind)
        if default is not None:
            self.dialect.give_default(self, node, default)
        return self.stage(node).output

    def adopt(self, value: Value) -> Value:
        """The value itself or, for a literal, a constant node that holds it."""
        if value.node.graph is not None:
            return value
        if value not in self._constants:
            tensor = value.op.tensor
            self.dialect.check_constant(self.graph, tensor.dtype)
            node = self.stage(self.dialect.make_constant(tensor))
            self._constants[value] = inference.as_constant(node, tensor)
        return self._constants[value]

    def stage(self, node: Node) -> Node:
        """Take in a node that was made by hand."""
        node.graph, node.device = self.graph, node.device or self.device
        self.pending.append(node)
        return node


def plain_attr(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return Tensor.of(value)
    return tuple(map(plain_attr, value)) if type(value) in (list, tuple) else value
