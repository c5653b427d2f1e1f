"""Branches, loops and composites. Their bodies are functions."""

from __future__ import annotations

from gir.dialects.base import Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.format import tensors
from gir.dialects.tflite.format.functions import COMPOSITE
from gir.dialects.tflite.format.tensors import INPUT_LEVELS, OUTPUT_LEVELS
from gir.errors import Decline, require
from gir.ir.attributes import FunctionRef
from gir.ir.graph import Graph
from gir.ops.base import Effect
from gir.ops.control import Call, If, Loop, Nested, give_to


def _body(n: Reading, attr: str, arguments: int, results: int) -> Graph:
    n.ignore(INPUT_LEVELS, OUTPUT_LEVELS)  # Bytes are passed as they are, and the body's nodes know their own.
    reference = n[attr]
    body = n.node.graph.model.functions.get(reference.name) if isinstance(reference, FunctionRef) else None
    if body is None or (len(body.inputs), len(body.outputs)) != (arguments, results):
        raise Decline("it names a subgraph that is missing, or does not fit it")
    if body.owner is not n.node:
        give_to(None, body)
    return body


def _stateless(op: Nested) -> Nested:
    """Only its place in the list of operators orders an effect, and a copy of its body would lose that."""
    require(op.effects() < Effect.READS, "what it runs has state, or an operator that may have")
    return op


@tflite.views("IF")
def _if(n: Reading) -> View:
    branches = (_body(n, attr, len(n.inputs) - 1, len(n.node.outputs)) for attr in ("then_branch", "else_branch"))
    return _stateless(If(tuple(branches), by_element=True)), *n.inputs


@tflite.views("WHILE")
def _while(n: Reading) -> View:
    count = len(n.inputs)
    require(len(n.node.outputs) == count, "it has the wrong number of outputs")
    body, test = _body(n, "body", count, count), _body(n, "cond", count, 1)
    verdict = test.outputs[0].value
    require(not tensors.entry(verdict.node, tensors.NOTED, verdict.index, {}).get("shape"), "its test gives a vector")
    operands = (None, None, *n.inputs)
    return _stateless(Loop(body, count, test)), *operands


@tflite.views(COMPOSITE)
def _composite(n: Reading) -> View:
    n.ignore("name", "version", "composite_attributes", "composite_attributes_format")
    require(None not in n.inputs, "an input is left out")
    return Call(_body(n, "decomposition", len(n.inputs), len(n.node.outputs))), *n.inputs
