"""Running a graph on numpy, with the evaluators that also fold constants."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gir.errors import Decline, GirError
from gir.evaluate import folding
from gir.evaluate.frames import run_dataflow
from gir.ir.graph import Graph
from gir.ir.node import Node, Value
from gir.ir.traversal import needed_for
from gir.ops.base import Opaque
from gir.ops.control import Nested
from gir.ops.dataflow import Dataflow
from gir.ops.elementwise import Cast
from gir.ops.sources import Constant, Input

Result = TypeVar("Result")

_MAX_CALL_DEPTH = 64


def run(graph: Graph, feeds: Mapping[Value, Any], fetches: Sequence[Value]) -> list[Any]:
    """Compute the fetched values from the fed ones."""
    return Interpreter().run(graph, [feeds], fetches)[0]


class _Plan(NamedTuple):
    nodes: list[Node]
    dying: dict[Node, list[Value]] | None  # What nothing needs after each node. None for TF1 control flow.


class Interpreter:
    """Runs several sets of feeds abreast, so that a weight is read once for them all.

    A weight is in memory only while its reader runs, and a result until its last reader has. Subclass it to watch.
    """

    def __init__(self) -> None:
        self._plans: dict[Graph, _Plan] = {}  # A loop's body is planned once.
        self._depth = 0

    def run(self, graph: Graph, feeds: Sequence[Mapping[Value, Any]], fetches: Sequence[Value]) -> list[list[Any]]:
        """The fetched values of each run. All feed the same values."""
        self._plans.pop(graph, None)
        return self._run(graph, [*map(dict, feeds)], fetches, ())

    def step(self, node: Node, operands: list[list[Any]]) -> list[list[Any]]:
        """A node's results in each run, from its operands in each. Branches and loops come here node by node."""
        if len(operands) > 1 and node.pure and all(all(map(operator.is_, row, operands[0])) for row in operands):
            return [self.evaluate(node, operands[0])] * len(operands)
        return self.each(partial(self.evaluate, node), operands)

    def each(self, function: Callable[[list[Any]], Result], operands: list[list[Any]]) -> list[Result]:
        """The runs are independent, so a subclass may give them to threads."""
        return [*map(function, operands)]

    def evaluate(self, node: Node, arrays: list[Any]) -> list[Any]:
        if isinstance(node.op, Opaque):
            raise Decline(node.op.reason)
        if isinstance(node.op, Cast) and node.op.dtype.is_integer and node.operands[0].dtype.is_float:
            # Any integer will do, and is often discarded, as is the logarithm of 0 in T5's positions.
            arrays = [np.where(node.op.is_defined(x := arrays[0]), x, np.zeros_like(x))]
        return folding.evaluate(node.op, arrays, [value.type for value in node.outputs])

    def _run(
        self, graph: Graph, runs: list[dict[Value, Any]], fetches: Sequence[Value], effects: Iterable[Node]
    ) -> list[list[Any]]:
        if graph not in self._plans:
            self._plans[graph] = _plan(graph, needed_for([*fetches, *effects], runs[0]), fetches)
        nodes, dying = self._plans[graph]
        if dying is None:
            return [run_dataflow(nodes, own, fetches, lambda node, x: self._execute(node, [x])[0]) for own in runs]
        for node in nodes:
            for values, results in zip(runs, self._execute(node, runs), strict=True):
                for value, result in zip(node.outputs, results, strict=False):
                    values.setdefault(value, result)
                for value in dying.get(node, ()):
                    values.pop(value, None)
        return _read(fetches, runs)

    def _call(self, outer: Mapping[Value, Any], body: Graph, arguments: Sequence[Any]) -> list[Any]:
        if self._depth == _MAX_CALL_DEPTH:
            raise Decline(f"calls nest more than {_MAX_CALL_DEPTH} deep")
        values = {value: outer[value] for value in body.captured if value in outer}
        values |= zip(body.inputs, arguments, strict=True)
        self._depth += 1
        try:
            effects = [pin.node for pin in body.control_outputs if pin.node]
            return self._run(body, [values], [pin.value for pin in body.outputs], effects)[0]
        finally:
            self._depth -= 1

    def _execute(self, node: Node, runs: Sequence[Mapping[Value, Any]]) -> list[list[Any]]:
        op = node.op
        try:
            operands = _read(node.inputs if isinstance(op, Opaque) else node.operands, runs)
            if isinstance(op, Input):
                if not node.operands:
                    raise GirError(f"the input {node.output.name!r} needs a value")
                return operands
            if isinstance(op, Nested):
                return [op.run(partial(self._call, own), *arrays) for own, arrays in zip(runs, operands, strict=True)]
            return self.step(node, operands)
        except (Decline, ValueError, IndexError, ArithmeticError) as reason:
            raise GirError(f"cannot run {node!r}: {reason}") from reason


def _read(wanted: Sequence[Value | None], runs: Sequence[Mapping[Value, Any]]) -> list[list[Any]]:
    constants = {value: value.array() for value in wanted if value is not None and value not in runs[0]}
    return [[value and (values[value] if value in values else constants[value]) for value in wanted] for values in runs]


def _plan(graph: Graph, needed: set[Node], fetches: Sequence[Value]) -> _Plan:
    nodes = graph.sorted_part(needed)
    if any(isinstance(node.op, Dataflow) for node in nodes):
        return _Plan(nodes, None)
    nodes = [node for node in nodes if not (isinstance(node.op, Constant) and node.output.tensor is not None)]
    last = {value: node for node in nodes for value in (*node.outputs, *node.reads(), *node.operands) if value}
    for value in fetches:
        last.pop(value, None)
    dying: dict[Node, list[Value]] = {}
    for value, node in last.items():
        dying.setdefault(node, []).append(value)
    return _Plan(nodes, dying)
