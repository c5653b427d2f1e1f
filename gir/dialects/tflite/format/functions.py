"""The subgraphs that operators run. They are the model's functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from flatbuffers import flexbuffers

from gir.dialects import nesting
from gir.dialects.nesting import Callee, Nesting
from gir.dialects.tflite.format import tensors
from gir.dialects.tflite.format.operators import builtin
from gir.ir.attributes import FunctionRef
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import Node, Value
from gir.ops.base import Effect, Op
from gir.rewrite.builder import Builder

COMPOSITE = "STABLEHLO_COMPOSITE"


def references(node: Node) -> list[FunctionRef]:
    facts = None if node.domain else builtin(node.op_type)
    held = (node.attrs.get(name) for name in sorted(facts.subgraphs)) if facts else ()
    items = (item for value in held for item in (value if type(value) is tuple else (value,)))
    return [item for item in items if isinstance(item, FunctionRef)]


class Subgraphs(Nesting):
    def callee(self, node: Node) -> Callee | None:
        named = references(node) if node.op_type == COMPOSITE else ()
        body = node.graph.model.functions.get(named[0].name) if named else None
        return None if body is None else Callee(body)

    def call(self, b: Builder, body: Graph, arguments: Sequence[Value]) -> Node:
        b.model.functions[body.name] = body
        attrs: dict[str, Any] = {"name": f"gir.{body.name}", "decomposition": FunctionRef(body.name)}
        attrs["composite_attributes"] = bytes(flexbuffers.Dumps({}))  # The runtime needs some.
        return b.native_node(COMPOSITE, arguments, attrs, len(body.outputs))

    def functions_named_by(self, node: Node) -> list[str]:
        return [reference.name for reference in references(node)]

    def parameter_defaults(self, body: Graph) -> Mapping[str, Any]:
        return {}

    def wanted_by_envelope(self, model: Model, nodes: Sequence[Node], kept: Mapping[str, object]) -> list[str]:
        """A subgraph that no builtin operator ran may be run by a custom one, or by a delegate."""
        listed = model.envelope.subgraphs if model.envelope else ()
        return [fields["function"] for fields in listed if fields.get("is_spare") and fields["function"] not in kept]

    def restate(self, node: Node, op: Op, kept_results: Sequence[int]) -> Mapping[str, Any]:
        names = (name for name in (tensors.NOTED, tensors.OUTPUT_DTYPES, tensors.OUTPUT_LEVELS) if name in node.attrs)
        return {name: tuple(node.attrs[name][position] for position in kept_results) for name in names}

    def needs_its_function(self, node: Node) -> str | None:
        return "it has state, and its place in the order matters" if node.effect >= Effect.READS else None

    def stays_a_call(self, node: Node) -> bool:
        """A delegate may have a kernel for the whole composite."""
        return True

    def may_specialize(self, node: Node) -> bool:
        return bool(node.op.bodies) and node.op_type != COMPOSITE


nesting.BY_DIALECT["tflite"] = Subgraphs()
