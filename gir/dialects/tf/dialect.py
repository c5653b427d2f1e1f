"""What follows from TensorFlow's operator signatures."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from gir import dtypes, sizes
from gir.dialects.base import Dialect
from gir.dialects.tf import outputs as guesses
from gir.dialects.tf.format import codec
from gir.dialects.tf.format.ranks import ranks
from gir.dialects.tf.format.signature import OpSignature, Port
from gir.errors import Decline, require
from gir.io.formats import Format
from gir.ir.attributes import FunctionRef, ShapeAttr
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import INPUT, STRUCTURAL, Node, Value
from gir.ir.tensor import Tensor
from gir.ir.types import Type
from gir.ops.base import Effect
from gir.rewrite.builder import Builder

_FORBIDDEN = re.compile(r"[^A-Za-z0-9_./>-]")
# Marked stateful, but all they do is hand out a handle or a random draw.
_FRESH_PREFIXES = ("VarHandleOp", "Variable", "HashTable", "MutableHashTable", "MutableDenseHashTable", "Random")
_FRESH = {"TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial"}
_READS = {
    *("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VarIsInitializedOp", "VariableShape"),
    *("IsVariableInitialized", "LookupTableFind", "LookupTableFindV2", "LookupTableSize", "LookupTableSizeV2"),
}
# Not marked stateful, yet not to be merged or dropped.
_WRITES = {"ControlTrigger", "_SwitchN"}


class TensorFlow(Dialect):
    name = "tf"
    default_format = "graphdef"
    messages = codec.messages
    title = "TensorFlow"
    names_values = has_opsets = runs_unused_nodes = False
    has_control_edges = has_checkpoints = places_nodes = True
    input_op_types = frozenset({"Placeholder", "PlaceholderV2", "PlaceholderWithDefault", "_Arg", INPUT})
    idle_op_types = frozenset({"Const", "Placeholder", INPUT})
    back_edge_op_types = frozenset({"NextIteration", "RefNextIteration"})
    variable_op_types = frozenset({"VarHandleOp", "VariableV2", "Variable"})
    ports_op_type = "IdentityN"

    def __init__(self) -> None:
        super().__init__(Path(__file__).parent / "format" / "signatures.tsv")
        self.signatures: dict[str, OpSignature | None] = {}  # Plugins add theirs here.

    def signature(self, op_type: str) -> OpSignature | None:
        try:
            return self.signatures[op_type]
        except KeyError:
            record = self._signature_record(op_type)
            return self.signatures.setdefault(op_type, record and OpSignature.from_record(record))

    def signature_in(self, graph: Graph, op_type: str) -> OpSignature | None:
        """The signature of an operator, or of a function of the graph's model that is called by its name."""
        signature = self.signature(op_type)
        if signature is None and (body := graph.model.functions.get(op_type)) is not None:
            return function_signature(body)
        return signature

    def defaults(self, node: Node) -> Mapping[str, Any]:
        signature = self.signature(node.op_type)
        return signature.defaults if signature else {}

    def check_form(self, node: Node) -> Mapping[str, Any]:
        signature = self.signature(node.op_type)
        if signature is None:
            return {}
        signature.check(len(node.inputs), node.attrs)
        return signature.defaults

    def check(self, node: Node) -> None:
        if (signature := self.signature(node.op_type)) is not None:
            signature.check(len(node.inputs), node.attrs)
            signature.check_operands(node.op_type, [value.dtype for value in node.inputs if value], node.attrs)
            ranks.check(node)

    def is_implied(self, node: Node, attr: str) -> bool:
        signature = self.signature(node.op_type)
        if signature is not None and attr in signature.implied:
            return True
        return attr.startswith("_") and attr != "_kernel"  # That one selects another implementation.

    def effect(self, node: Node) -> Effect:
        op_type = node.op_type
        signature = self.signature(op_type)
        if op_type in self.input_op_types:
            return Effect.FRESH
        if op_type in _READS:
            return Effect.READS
        if signature is None or op_type in _WRITES or any(function_refs(node)):
            return Effect.WRITES
        if signature.stateful and (op_type in _FRESH or op_type.startswith(_FRESH_PREFIXES)):
            return Effect.WRITES if "Queue" in op_type or "Dataset" in op_type else Effect.FRESH
        takes_state = any(port.is_reference for port in signature.inputs) or any(
            value is not None and value._type is not None and value._type.dtype is dtypes.resource
            for value in node.inputs
        )
        return Effect.WRITES if signature.stateful or takes_state else Effect.PURE

    def input_types(self, node: Node) -> list[Type]:
        """What the signature says of each operand."""
        signature = self.signature_in(node.graph, node.op_type)
        return signature.types(signature.inputs, node.attrs) if signature else [Type()] * len(node.inputs)

    def result_types(self, node: Node) -> list[Type]:
        signature = self.signature_in(node.graph, node.op_type)
        types = signature.types(signature.outputs, node.attrs) if signature else []
        if shapes := self.exclusive.get(node.op_type, ("", None))[1]:
            with suppress(Decline):
                self.check_form(node)
                for port, shape in enumerate(shapes(node)[: len(types)]):
                    types[port] = types[port].with_shape(shape)
        return types + [Type()] * (len(node.outputs) - len(types))

    def make_node(
        self, graph: Graph, op_type: str, domain: str, inputs: list[Value | None], attrs: dict[str, Any], outputs: int
    ) -> Node:
        signature = self.signature_in(graph, op_type)
        if signature is None:
            return Node(op_type, "", inputs, attrs, outputs)
        if 0 < signature.removed_in <= (graph.model.version or codec.PRODUCER):
            raise Decline(f"TensorFlow has withdrawn {op_type}")
        require(None not in inputs, f"{op_type} has no optional operands")
        attrs = signature.complete(op_type, [value.dtype for value in inputs if value], attrs)
        return Node(op_type, "", inputs, attrs, len(signature.output_labels(attrs)))

    def make_constant(self, tensor: Tensor) -> Node:
        require(tensor.dtype in codec.DTYPE_CODES and tensor.dtype.bits >= 8, f"TensorFlow has no {tensor.dtype} Const")
        return Node("Const", attrs={"dtype": tensor.dtype, "value": tensor})

    def make_input(self, graph: Graph, kind: Type) -> Node:
        require(kind.dtype is not dtypes.unknown, "its element type is not known")
        if graph is not graph.model.graph:
            return Node(INPUT, attrs={"dtype": kind.dtype}, domain=STRUCTURAL)
        return Node("Placeholder", attrs={"dtype": kind.dtype, "shape": codec.shape_attr(kind.shape)})

    def give_default(self, b: Builder, new_input: Node, default: Tensor) -> None:
        new_input.op_type, new_input.inputs = "PlaceholderWithDefault", (b.adopt(b.constant(default)),)

    def legal_name(self, name: str) -> str:
        name = _FORBIDDEN.sub("_", name)
        return name if name[:1].isalnum() or name.startswith(".") else f"n{name}"

    def variables(self, graph: Graph) -> dict[Node, Type]:
        shapes = {node: node.attrs.get("shape") for node in graph.nodes if node.op_type in self.variable_op_types}
        return {n: codec.port_type(n.attrs.get("dtype"), s and codec.symbolic_shape(s)) for n, s in shapes.items()}

    def takes_checkpoint(self, model: Model) -> bool:
        """Whether a checkpoint could hold any of it: it has variables, captures some, or restores other state."""
        return any(
            node.op_type in self.variable_op_types
            or node.op_type.startswith("Restore")
            or node.attrs.get("dtype") is dtypes.resource
            for node in model.nodes()
        )

    def draws(self, node: Node) -> bool:
        return "seed2" in self.defaults(node)

    def seed_attrs(self, node: Node, seed: int) -> dict[str, Any]:
        return {} if node.attrs.get("seed") or node.attrs.get("seed2") else {"seed": seed}

    def noted_types(self, graph: Graph) -> Callable[[Value], Type]:
        return partial(_noted_type, graph)

    def strip_metadata(self, model: Model) -> list[str]:
        from gir.dialects.tf.format import metadata

        return metadata.strip(model)

    def set_metadata(self, model: Model, entries: Mapping[str, str], format: Format) -> None:
        from gir.dialects.tf.format import metadata

        metadata.set_entries(model, entries, format)

    holds_numbers = staticmethod(guesses.holds_numbers)
    is_chore = staticmethod(guesses.is_chore)
    likely_outputs = staticmethod(guesses.likely_outputs)
    answers_among = staticmethod(guesses.answers_among)


def _noted_type(graph: Graph, value: Value) -> Type:
    from gir.dialects.tf.ops import state  # It imports this module.

    node, source = value.node, value.node.inputs[0] if value.node.inputs else None
    shapes = None if graph.stale_notes else node.attrs.get("_output_shapes")
    batch: tuple[sizes.Dim, ...] = ()
    if value.dtype not in (dtypes.variant, dtypes.resource) and "output_types" in node.attrs:
        shapes = node.attrs.get("output_shapes")  # Of an iterator's elements.
    elif node.op_type.startswith("QueueDequeue") and source:
        shapes = state.before_identities(source).node.attrs.get("shapes")
        count = node.inputs[-1].tensor if "Many" in node.op_type and node.inputs[-1] else None
        batch = (count.numpy().item() if count else sizes.unknown(),) * (len(node.inputs) - 1)
    shape = shapes[value.index] if type(shapes) is tuple and value.index < len(shapes) else None
    dims = codec.symbolic_shape(shape) if isinstance(shape, ShapeAttr) else None
    wanted = (kind.dtype for reader, place in value.uses for kind in tf.input_types(reader)[place : place + 1])
    dtype = next((dtype for dtype in (value.dtype, *wanted) if dtype is not dtypes.unknown), dtypes.unknown)
    return Type(dtype, None if dims is None else batch + dims)


def function_refs(node: Node) -> Iterator[FunctionRef]:
    """The functions that a node's attributes name."""
    pending = list(node.attrs.values())
    while pending:
        value = pending.pop()
        if isinstance(value, FunctionRef):
            yield value
            pending += value.attrs.values()
        elif type(value) is tuple and value and isinstance(value[0], FunctionRef):
            pending += value


def function_signature(body: Graph) -> OpSignature:
    if body.envelope is not None and not body.edited:
        return OpSignature.from_op_def(body.envelope.shell.message.signature)
    inputs = [Port(value.name, codec.DTYPE_CODES[value.dtype]) for value in body.inputs]
    return OpSignature(inputs, [Port(pin.name, codec.DTYPE_CODES[pin.value.dtype]) for pin in body.outputs], True)


tf = TensorFlow()
