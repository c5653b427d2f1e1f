"""TensorFlow's function library, and the ways to call into it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gir import dtypes
from gir.dialects import nesting
from gir.dialects.nesting import Callee, Nesting
from gir.dialects.tf.dialect import function_refs, function_signature, tf
from gir.dialects.tf.format import codec
from gir.errors import require
from gir.io import wire
from gir.ir.attributes import FunctionRef, ShapeAttr
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import Node, Value
from gir.ops.base import Op
from gir.ops.control import Loop
from gir.rewrite.builder import Builder

CALL_OP_TYPES = ("PartitionedCall", "StatefulPartitionedCall")
# Attributes of a call or of its function, by which it is compiled, or run as one unit with its own random state.
UNIT_MARKS = ("_XlaMustCompile", "_noinline")
# Those by which a runtime or a converter may put something else in the function's place, such as cuDNN's LSTM.
_API = "api_implements"
_INTERFACE_MARKS = (_API, "_implements")


class Library(Nesting):
    def callee(self, node: Node) -> Callee | None:
        functions = node.graph.model.functions
        if node.op_type in CALL_OP_TYPES:
            ref = node.attrs.get("f")
            if isinstance(ref, FunctionRef) and ref.name in functions:
                return Callee(functions[ref.name], ref.attrs)
        elif node.op_type in functions and tf.signature(node.op_type) is None:
            return Callee(functions[node.op_type], node.attrs)
        return None

    def call(self, b: Builder, body: Graph, arguments: Sequence[Value]) -> Node:
        b.model.functions[body.name] = body
        attrs = {"f": FunctionRef(body.name, {}), "Tout": [pin.value.dtype for pin in body.outputs]}
        return b.native_node("PartitionedCall", arguments, attrs)

    def functions_named_by(self, node: Node) -> list[str]:
        by_name = [node.op_type] if node.op_type in node.graph.model.functions else []
        return by_name + [ref.name for ref in function_refs(node)]

    def parameter_defaults(self, body: Graph) -> Mapping[str, Any]:
        return function_signature(body).defaults if body.envelope and not body.edited else {}

    def wanted_by_envelope(self, model: Model, nodes: Sequence[Node], kept: Mapping[str, object]) -> list[str]:
        return self.named_by_envelope(model, nodes, kept) + _interchangeable(model, kept)

    def named_by_envelope(self, model: Model, nodes: Sequence[Node], kept: Mapping[str, object]) -> list[str]:
        wanted = list(model.envelope.shell.message.object_graph_def.concrete_functions) if model.envelope else []
        wanted += model.envelope.lifted.as_they_are if model.envelope and model.envelope.lifted else []
        if (library := _library(model)) is not None:
            wanted += [entry.gradient_func for entry in library.gradient if entry.function_name in kept]
            if library.registered_gradients:
                in_use = {node.attrs.get("_gradient_op_type") for node in nodes}
                wanted += [e.gradient_func for e in library.registered_gradients if e.registered_op_type in in_use]
        return wanted

    def forget_functions(self, model: Model) -> None:
        if (library := _library(model)) is not None:
            wire.keep_only(library.gradient, lambda entry: entry.function_name in model.functions)
            wire.keep_only(library.registered_gradients, lambda entry: entry.gradient_func in model.functions)

    def copy_changes(self, node: Node, scope: str) -> Mapping[str, Any]:
        attrs = node.attrs
        changes: dict[str, Any] = {}
        if "frame_name" in attrs:
            changes["frame_name"] = f"{scope}{attrs['frame_name']}"
        if "_class" in attrs:  # It is rebuilt from the pins: a function may name nodes that it lacks.
            changes["_class"] = None
        if attrs.get("use_node_name_sharing") and not attrs.get("shared_name"):
            changes["shared_name"] = node.name
        return changes

    def completion(self, call: Node, results: Sequence[Value | None]) -> Node:
        types = tuple(kind.dtype for kind in tf.result_types(call))
        require(len(types) == len(results) and dtypes.unknown not in types, "the types of its results are not known")
        if len(types) == 1:
            return Node("Identity", "", results, {"T": types[0]})
        return Node("IdentityN", "", results, {"T": types}, len(types)) if types else Node("NoOp", outputs=0)

    def restate(self, node: Node, op: Op, kept_results: Sequence[int]) -> Mapping[str, Any]:
        node.raw = None  # Its bytes may hold a full type for each of its former results.
        types = tuple(value.dtype for value in op.bodies[0].inputs)
        changes: dict[str, Any] = {"_num_original_outputs": None, "_read_only_resource_inputs": None}
        changes["T" if isinstance(op, Loop) else "Tin"] = types
        for name in ("output_shapes", "_output_shapes"):
            if shapes := dict(enumerate(node.attrs.get(name, ()))):
                changes[name] = tuple(shapes.get(position, ShapeAttr(None)) for position in kept_results)
        if not isinstance(op, Loop):
            declared, given = dict(enumerate(node.attrs.get("Tout", ()))), op.bodies[0].outputs
            changes["Tout"] = tuple(declared.get(at) or given[at].value.dtype for at in kept_results)
        return changes

    def needs_its_function(self, node: Node) -> str | None:
        if node.op_type.startswith(("Xla", "TPU")) and node.op_type != "XlaCallModule":
            return f"{node.op_type} runs only in a compiled function"
        return None

    def stays_a_call(self, node: Node) -> bool:
        callee = self.callee(node)
        marks = (*UNIT_MARKS, *_INTERFACE_MARKS)
        return callee is not None and any(node.attrs.get(mark) or mark_of(callee.body, mark) for mark in marks)

    def may_specialize(self, node: Node) -> bool:
        return self.callee(node) is None or (node.op_type in CALL_OP_TYPES and self.stays_a_call(node))

    def differentiated_by(self, node: Node) -> list[str]:
        return self.functions_named_by(node) if node.op_type == "SymbolicGradient" else []


def mark_of(body: Graph, name: str) -> Any:
    """The value of one of a function's own attributes, or None."""
    attrs = body.envelope.shell.message.attr if body.envelope else {}
    return codec.attr_from_message(attrs[name]) if name in attrs else None


def marks_of(body: Graph) -> dict[str, Any]:
    """All of a function's own attributes."""
    return {name: mark_of(body, name) for name in (body.envelope.shell.message.attr if body.envelope else ())}


def _interchangeable(model: Model, kept: Mapping[str, object]) -> list[str]:
    """Those of the kept functions that something may take the place of, and the functions that may take it."""
    marked = [name for name in kept if any(mark_of(model.functions[name], mark) for mark in _INTERFACE_MARKS)]
    apis = {_api_of(model.functions[name]) for name in marked} - {None}
    return marked + [name for name, body in model.functions.items() if apis and _api_of(body) in apis]


def alternatives(body: Graph) -> list[Graph]:
    """The functions that the runtime may call in its place."""
    if (api := _api_of(body)) is None:
        return []
    return [other for other in body.model.functions.values() if other is not body and _api_of(other) == api]


def _api_of(body: Graph) -> tuple[str, bool] | None:
    """The interface that it implements, and whether it is one half of a pair for training."""
    if not isinstance(api := mark_of(body, _API), str):
        return None
    return api, bool(mark_of(body, "forward_function_name") or mark_of(body, "backward_function_name"))


def _library(model: Model) -> Any:
    envelope = model.graph.envelope
    return envelope.library.message if envelope and envelope.library else None


library = nesting.BY_DIALECT[tf.name] = Library()
