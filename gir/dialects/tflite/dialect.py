"""What follows from TFLite's schema."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gir import dtypes
from gir.dialects.base import Dialect, Reading, View
from gir.dialects.tflite import quantization, state
from gir.dialects.tflite.format import operators, schema, tensors
from gir.dialects.tflite.format.envelope import HOME, WORKING_METADATA, ModelEnvelope
from gir.dialects.tflite.format.operators import CONSTANT, PACKED, RANDOM, SOURCES, VARIABLE, builtin
from gir.dialects.tflite.format.schema import UNKNOWN
from gir.dialects.tflite.format.tensors import INPUT_LEVELS, OUTPUT_DTYPES, OUTPUT_LEVELS
from gir.dtypes import DType
from gir.errors import Decline, require
from gir.io.formats import Format
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import INPUT, STRUCTURAL, Node, Value
from gir.ir.tensor import Tensor
from gir.ir.types import Kind, Type
from gir.ops.base import Effect
from gir.rewrite.builder import Builder

_NOTES = frozenset({tensors.NOTED, operators.NOTED, HOME})
_OF_PORTS = frozenset({INPUT_LEVELS, OUTPUT_LEVELS, OUTPUT_DTYPES})
# The operators whose shape rules need a rank, with the input whose element type they pass on.
_MOVES = "STRIDED_SLICE SLICE GATHER GATHER_ND CONCATENATION PACK UNPACK SPLIT_V SQUEEZE EXPAND_DIMS RESHAPE TILE"
_KEEP_DTYPE = {"SPLIT": 1} | dict.fromkeys([*_MOVES.split(), "PAD", "PADV2", "MIRROR_PAD", "TRANSPOSE"], 0)


class TFLite(Dialect):
    name = default_format = "tflite"
    title = "TFLite"
    names_values = runs_unused_nodes = True
    has_control_edges = has_opsets = False
    input_op_types = frozenset({INPUT})
    idle_op_types = SOURCES

    def __init__(self) -> None:
        super().__init__(Path(schema.__file__).with_suffix(".json"))

    def known_op_types(self) -> list[str]:
        return list(schema.enumeration("BuiltinOperator").codes)

    def viewer_of(self, node: Node) -> Callable[[Reading], View] | None:
        return self.viewers.get(f"{STRUCTURAL}::{VARIABLE}") if state.starts_variable(node) else super().viewer_of(node)

    def view(self, node: Node) -> View:
        is_quantized = INPUT_LEVELS in node.attrs or OUTPUT_LEVELS in node.attrs
        return quantization.view(node, super().view) if is_quantized else super().view(node)

    def defaults(self, node: Node) -> Mapping[str, Any]:
        facts = None if node.domain else builtin(node.op_type)
        return facts.defaults if facts else {}

    def check_form(self, node: Node) -> Mapping[str, Any]:
        if node.domain or (facts := builtin(node.op_type)) is None:
            return {}
        count, results = len(node.inputs), len(node.outputs) - node.attrs.get(operators.GIVES_STATE, 0)
        fits = facts.least <= count <= (count if facts.most is None else facts.most)
        fits = fits and None not in (node.inputs if facts.most is None and facts.least else node.inputs[: facts.least])
        require(fits and facts.outputs in (None, results), "it has the wrong number of inputs or outputs")
        return facts.defaults

    def check(self, node: Node) -> None:
        if node.domain:
            return
        if (facts := builtin(node.op_type)) is None:
            require(node.op_type.startswith(operators.UNKNOWN_PREFIX), f"TFLite has no {node.op_type}")
            return
        self.check_form(node)
        for name, value in node.attrs.items():
            if (field := facts.fields.get(name)) is None:
                require(name in _OF_PORTS or name == UNKNOWN or name[:1] == "_", f"{node.op_type} has no {name}")
            elif field.enumeration and type(value) is not int and value not in field.enumeration.codes:
                raise Decline(f"the {name} of a {node.op_type} cannot be {value!r}")

    def is_implied(self, node: Node, attr: str) -> bool:
        is_of_source = node.domain == STRUCTURAL and attr in ("type", OUTPUT_LEVELS)
        return attr in _NOTES or attr == OUTPUT_DTYPES or is_of_source

    def effect(self, node: Node) -> Effect:
        op_type = node.op_type
        if node.domain == STRUCTURAL:
            return Effect.FRESH
        if node.domain or (facts := builtin(op_type)) is None or facts.subgraphs or UNKNOWN in node.attrs:
            return Effect.WRITES
        if op_type in operators.STATEFUL or any(x and state.is_variable(x) for x in (*node.inputs, *node.outputs)):
            return Effect.WRITES
        if op_type in operators.READS_STATE:
            return Effect.READS
        return Effect.FRESH if op_type in RANDOM or op_type in ("HASHTABLE", "VAR_HANDLE") else Effect.PURE

    def result_types(self, node: Node) -> list[Type]:
        if node.domain == STRUCTURAL and tensors.NOTED in node.attrs:
            return [tensors.declared_type(table) for table in node.attrs[tensors.NOTED]]
        data = next(iter(node.inputs[_KEEP_DTYPE[node.op_type] :]), None) if node.op_type in _KEEP_DTYPE else None
        own = data.dtype if data and not node.domain else dtypes.unknown
        declared = (tensors.entry(node, OUTPUT_DTYPES, value.index, own) for value in node.outputs)
        return list(map(tensors.plain_type, declared))

    def make_node(
        self, graph: Graph, op_type: str, domain: str, inputs: list[Value | None], attrs: dict[str, Any], outputs: int
    ) -> Node:
        if not domain and (facts := builtin(op_type)) is not None:
            attrs = {name: value for name, value in attrs.items() if facts.defaults.get(name) != value}
            outputs = outputs if facts.outputs is None else facts.outputs
            for position, value in enumerate(inputs):
                is_read = op_type == "DENSIFY" or (op_type, position) == ("FULLY_CONNECTED", 1)
                require(is_read or not value or value.node.op_type != PACKED, f"{op_type} does not read packed weights")
        for dtype in attrs.get(OUTPUT_DTYPES, ()):
            self.check_constant(graph, dtype)
        return Node(op_type, "", inputs, attrs, outputs, domain)

    def check_constant(self, graph: Graph, dtype: DType) -> None:
        require(schema.has_dtype(dtype), f"TFLite has no {dtype}")

    def make_constant(self, tensor: Tensor) -> Node:
        require(schema.has_dtype(tensor.dtype), f"TFLite has no {tensor.dtype}")
        return Node(CONSTANT, attrs={"value": tensor}, domain=STRUCTURAL)

    def make_input(self, graph: Graph, kind: Type) -> Node:
        is_held = kind.kind in (Kind.TENSOR, Kind.RESOURCE, Kind.VARIANT) and schema.has_dtype(kind.dtype)
        require(is_held, f"TFLite has no {kind}")
        return Node(INPUT, attrs={"type": kind}, domain=STRUCTURAL)

    def give_default(self, b: Builder, new_input: Node, default: Tensor) -> None:
        raise Decline("an input of a TFLite model has no default")

    def variables(self, graph: Graph) -> dict[Node, Type]:
        found = {node: self.result_types(node)[0] for node in graph.nodes if node.op_type == VARIABLE}
        reads = (node for node in graph.nodes if node.op_type == "READ_VARIABLE" and node.inputs and node.outputs)
        noted = self.noted_types(graph)
        return found | {handle.node: noted(node.output) for node in reads if (handle := node.inputs[0])}

    live = staticmethod(state.live)
    first_values = staticmethod(state.first_values)
    forget_variables = staticmethod(state.forget_variables)
    give_last_state = staticmethod(state.give_last_state)

    def draws(self, node: Node) -> bool:
        return not node.domain and node.op_type in RANDOM

    def seed_attrs(self, node: Node, seed: int) -> dict[str, Any]:
        return {} if node.attrs.get("seed") or node.attrs.get("seed2") else {"seed": seed}

    def noted_types(self, graph: Graph) -> Callable[[Value], Type]:
        def noted(value: Value) -> Type:
            table = tensors.entry(value.node, tensors.NOTED, value.index)
            kind = Type() if table is None else tensors.declared_type(table, empty_is_scalar=False)
            return kind.with_shape(None) if graph.stale_notes else kind

        return noted

    def rename_ports(self, graph: Graph, names: Mapping[str, str]) -> None:
        for fields in graph.model.envelope.subgraphs if graph.model.envelope else ():
            if "outputs" in fields:
                fields["outputs"] = tuple(names.get(name, name) for name in fields["outputs"])

    def strip_metadata(self, model: Model) -> list[str]:
        if (envelope := model.envelope) is None:
            return []
        notes = ["the files that were packed with the model, such as labels, were removed"] * bool(envelope.archive)
        envelope.metadata = [(name, data) for name, data in envelope.metadata if name in WORKING_METADATA]
        envelope.unnamed_metadata, envelope.archive, model.graph.edited = [], b"", True
        envelope.fields.pop("description", None)
        return notes

    def set_metadata(self, model: Model, entries: Mapping[str, str], format: Format) -> None:
        envelope = model.envelope = model.envelope or ModelEnvelope()
        envelope.metadata = [(name, data) for name, data in envelope.metadata if name not in entries]
        envelope.metadata += [(name, schema.text_bytes(text)) for name, text in entries.items()]
        model.graph.edited = True


tflite = TFLite()
