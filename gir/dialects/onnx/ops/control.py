"""Calls, If, Loop and Scan."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.base import CALL_BY_NAME, Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.dialects.onnx.format.functions import local_functions
from gir.errors import Decline, require
from gir.ir.graph import Graph
from gir.ir.node import Value
from gir.ir.types import Type
from gir.ops.control import Call, Choose, If, Loop, Repeat, Sweep
from gir.rewrite.bodies import build_body
from gir.rewrite.builder import Builder
from gir.rewrite.edit import Edit


@onnx.views(CALL_BY_NAME)
def _call(n: Reading) -> View:
    callee = local_functions.callee(n.node)
    if callee is None or n.node.subgraphs:
        raise onnx.unknown(n.node)
    n.ignore(*n.node.attrs)
    return Call(callee.body), *n.inputs


def _body(n: Reading, attr: str, arguments: int, results: int) -> Graph:
    body = n[attr]
    if not isinstance(body, Graph) or (len(body.inputs), len(body.outputs)) != (arguments, results):
        raise Decline(f"its {attr} does not fit it")
    return body


@onnx.views("If")
def _if(n: Reading) -> View:
    branches = tuple(_body(n, attr, 0, len(n.node.outputs)) for attr in ("then_branch", "else_branch"))
    return If(branches, by_element=True), n[0]


@onnx.views("Loop")
def _loop(n: Reading) -> View:
    initial, count = n.inputs[2:], len(n.node.outputs)
    require(None not in initial and len(initial) <= count, "a carried value is left out")
    body = _body(n, "body", len(initial) + 2, count + 1)
    # The runtime passes these two as scalars or as vectors, as the body declares them.
    header = tuple((1,) if value.node.attrs["type"].shape else () for value in body.inputs[:2])
    gathered = (Sweep(),) * (count - len(initial))
    operands = (n.get(0), n.get(1), *initial)
    return Loop(body, len(initial), header=header, gathered=gathered), *operands


@onnx.views("Scan")
def _scan(n: Reading) -> View:
    require(n.opset >= 9, "gir does not model the batches of opset 8")
    carried, count = len(n.inputs) - n["num_scan_inputs"], len(n.node.outputs)
    require(None not in n.inputs and 0 <= carried <= count, "a carried value is left out")

    def sweeps(side: str, length: int) -> tuple[Sweep, ...]:
        axes, directions = (n.get(f"scan_{side}_{what}") or (0,) * length for what in ("axes", "directions"))
        return tuple(Sweep(axis, bool(back)) for axis, back, _ in zip(axes, directions, range(length), strict=True))

    scanned, gathered = sweeps("input", n["num_scan_inputs"]), sweeps("output", count - carried)
    operands = (None, None, *n.inputs)
    return Loop(_body(n, "body", len(n.inputs), count), carried, scanned=scanned, gathered=gathered), *operands


@onnx.emits(Choose)
def _emit_choose(b: Builder, op: Choose, condition: Value) -> list[Value]:
    then = build_body(b, "then", [], lambda inner, _: op.then(inner))
    otherwise = build_body(b, "else", [], lambda inner, _: op.otherwise(inner))
    require(then.outputs, "ONNX has no If without results")
    return b.native_node("If", [condition], {"then_branch": then, "else_branch": otherwise}, len(then.outputs)).outputs


@onnx.emits(Repeat)
def _emit_repeat(b: Builder, op: Repeat, limit: Value | None, start: Value | None, *initial: Value) -> list[Value]:
    def trip(inner: Edit, inputs: list[Value]) -> list[Value]:
        index, goes_on, *carried = inputs
        made = op.step(inner, index, carried)
        return [made.goes_on or goes_on, *made.carried, *made.gathered]

    body = build_body(b, "body", [Type(dtypes.int64, ()), Type(dtypes.bool_, ()), *op.types], trip)
    require(len(body.outputs) > 1, "ONNX has no Loop without results")
    operands = [limit, start or b.constant(True), *initial]
    return b.native_node("Loop", operands, {"body": body}, len(body.outputs) - 1).outputs
