"""What follows from ONNX's operator schemas."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gir import dtypes
from gir.dialects.base import Dialect
from gir.dialects.onnx.format import codec
from gir.dialects.onnx.format.envelope import GRAPH_VALUE_INFO
from gir.dialects.onnx.format.ranks import ranks
from gir.dtypes import DType
from gir.errors import Decline, Final, require
from gir.io import wire
from gir.io.formats import Format
from gir.ir.attributes import Parameter, comparable
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import INITIALIZER, INPUT, STRUCTURAL, Node, Value
from gir.ir.tensor import Tensor
from gir.ir.types import Kind, Type
from gir.ops.base import Effect
from gir.rewrite.builder import Builder

SPARSE_INITIALIZER = "SparseInitializer"
NEGATIVE_AXES_SINCE = 11  # Before it, no axis or index counts from the end, though the schemas do not show that.

_RANDOM = {"Multinomial", "Bernoulli", "Dropout"}
_RANDOM |= {f"Random{distribution}{like}" for distribution in ("Normal", "Uniform") for like in ("", "Like")}
_CONTAINERS = {Kind.SEQUENCE: "seq(", Kind.OPTIONAL: "optional("}
_RESULT_TYPE_ATTRS = ("to", "dtype", "output_dtype")
_SCHEMA_NAMES = {dtype: dtype.name.replace("_", "") for dtype in codec.DTYPE_CODES} | {
    dtypes.float32: "float",
    dtypes.float64: "double",
    dtypes.named("float4_e2m1fn"): "float4e2m1",
    dtypes.named("float8_e8m0fnu"): "float8e8m0",
}
_ATTR_TYPES: dict[int, type] = dict.fromkeys((codec.FLOATS, codec.INTS, codec.STRINGS), tuple)
_ATTR_TYPES |= {codec.FLOAT: float, codec.INT: int, codec.STRING: str, codec.TENSOR: Tensor, codec.GRAPH: Graph}
_SCHEMA_DTYPES = {name: dtype for dtype, name in _SCHEMA_NAMES.items()}


class Schema:
    """One version of an operator."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        self.since: int = record["since"]
        self.deprecated: bool = record["deprecated"]
        self.is_standard: bool = record.get("is_standard", True)  # Otherwise ONNX Runtime's own, and never written.
        self.has_body: bool = record["has_body"]
        self.inputs: list[str] = record["inputs"]  # Each port's type variable; the last may repeat.
        self.outputs: list[str] = record["outputs"]
        self.required: list[int] = record["required"]
        self.max_inputs: int = record["max_inputs"]
        self.output_counts = range(record["min_outputs"], record["max_outputs"] + 1)
        self.types: dict[str, list[str]] = record["types"]
        self.required_attrs: list[str] = record["required_attrs"]
        self.mixes_types: bool = record["mixes_types"]  # Whether the repeats of its last input may differ in type.
        self.has_kernel: bool = record["has_kernel"] or self.has_body
        self.kernels: dict[str, list[str]] = record["kernels"]  # The types that ONNX Runtime runs it on.
        self.attr_kinds: dict[str, int] = {name: kind for name, (kind, _) in record["attrs"].items()}
        self.defaults = {
            name: codec.attr_from_message(wire.parse(codec.messages.AttributeProto, bytes.fromhex(default)))
            for name, (_, default) in record["attrs"].items()
            if default is not None
        }

    def variables(self, inputs: Sequence[Value | None]) -> list[tuple[str, Type]]:
        """Each operand's type variable, with its type."""
        last = len(self.inputs) - 1
        return [(self.inputs[min(i, last)], value.type) for i, value in enumerate(inputs) if value and self.inputs]

    def type_names(self, variable: str) -> list[str]:
        return self.types.get(variable, [variable.removeprefix("tensor(").removesuffix(")")])

    def allows(self, variable: str, dtype: DType) -> bool:
        return _SCHEMA_NAMES.get(dtype) in self.type_names(variable)

    def runs_on(self, variable: str, dtype: DType) -> bool:
        name, kernels = _SCHEMA_NAMES.get(dtype), self.kernels.get(variable)
        if not self.allows(variable, dtype):
            return False
        # The runtime casts around a float kernel for half precision.
        return not kernels or name in kernels or (dtype is dtypes.float16 and "float" in kernels)


class Onnx(Dialect):
    name = default_format = "onnx"
    title = "ONNX"
    messages = codec.messages
    names_values = has_opsets = runs_unused_nodes = needs_ranks = True
    has_control_edges = False
    input_op_types = frozenset({INPUT})
    idle_op_types = frozenset({"Constant", INPUT, INITIALIZER, SPARSE_INITIALIZER})

    def __init__(self) -> None:
        super().__init__(Path(__file__).parent / "format" / "signatures.tsv")
        self._schemas: dict[tuple[str, str, int], Schema | None] = {}

    def schema(self, op_type: str, domain: str, opset: int) -> Schema | None:
        """The standard's."""
        found = self._any_schema(op_type, domain, opset)
        return found if found and found.is_standard else None

    def schema_of(self, node: Node) -> Schema | None:
        """The standard's, or else ONNX Runtime's, which takes its own domain for imported."""
        return self._any_schema(node.op_type, node.domain, node.graph.model.opsets.get(node.domain, 1))

    def _any_schema(self, op_type: str, domain: str, opset: int) -> Schema | None:
        key = op_type, domain, opset
        if key not in self._schemas:
            versions = self._signature_record(f"{domain}::{op_type}" if domain else op_type) or []
            found = next((Schema(record) for record in versions if record["since"] <= opset), None)
            self._schemas[key] = None if found and found.deprecated and not found.is_standard else found
        return self._schemas[key]

    def defaults(self, node: Node) -> Mapping[str, Any]:
        schema = self.schema_of(node)
        return schema.defaults if schema else {}

    def check_form(self, node: Node) -> Mapping[str, Any]:
        schema, inputs = self.schema_of(node), node.inputs
        if schema is None:
            return {}
        fits = len(inputs) <= schema.max_inputs and len(node.outputs) in schema.output_counts
        for position in schema.required:
            fits = fits and position < len(inputs) and inputs[position] is not None
        if schema.max_inputs > len(schema.inputs):
            fits = fits and None not in inputs[len(schema.inputs) - 1 :]
        require(fits, "its inputs or outputs do not fit its schema")
        for name, value in node.attrs.items():
            wanted = _ATTR_TYPES.get(schema.attr_kinds.get(name, 0), object)
            require(isinstance(value, (wanted, Parameter)), "an attribute is of the wrong kind")
        return schema.defaults

    def check(self, node: Node) -> None:
        op_type, opset, schema = node.op_type, node.graph.model.opsets.get(node.domain, 0), self.schema_of(node)
        # The runtime's own gain inputs and attributes from release to release, with no new version.
        if schema is None or not schema.is_standard:
            versions = None if node.domain else self._signature_record(op_type)
            is_only_its_own = schema and not any(record.get("is_standard", True) for record in versions or ())
            require(not versions or is_only_its_own, f"opset {opset} has no {op_type}")
            return
        self.check_form(node)
        for name in node.attrs:
            if name not in schema.attr_kinds and not name.startswith("_"):
                raise Decline(f"{op_type} has no {name} in opset {opset}")
        for name in schema.required_attrs:
            require(name in node.attrs, f"{op_type} needs the attribute {name}")
        bound: dict[str, DType] = {}
        ports = schema.variables(node.inputs)
        is_exempt = node.subgraphs or op_type in ("Constant", "SequenceEmpty")
        if not is_exempt and schema.outputs and schema.outputs[0] not in schema.inputs:
            asked = next((node.attrs[name] for name in _RESULT_TYPE_ATTRS if node.attrs.get(name)), None)
            ports.append((schema.outputs[0], Type(codec.DTYPES[asked]) if asked in codec.DTYPES else node.output.type))
        for variable, kind in ports:
            if prefix := _CONTAINERS.get(kind.kind):
                takes_it = any(name.startswith(prefix) for name in schema.type_names(variable))
                require(takes_it or node.domain, f"opset {opset} has no {op_type} for a {kind.kind.value}")
            if kind.kind is Kind.TENSOR and kind.dtype is not dtypes.unknown:
                if not schema.allows(variable, kind.dtype):
                    raise Decline(f"opset {opset} has no {op_type} for {kind.dtype}")
                if bound.setdefault(variable, kind.dtype) is not kind.dtype and not schema.mixes_types:
                    raise Decline(f"opset {opset} has no {op_type} for {bound[variable]} with {kind.dtype}")
        if not node.domain:
            ranks.check(node)

    def is_implied(self, node: Node, attr: str) -> bool:
        return attr == "consumed_inputs" or (attr == "type" and node.domain == STRUCTURAL)

    def effect(self, node: Node) -> Effect:
        schema = self.schema_of(node)
        if schema is None or not schema.is_standard:
            return Effect.WRITES
        inner = [inner.effect for graph in node.subgraphs for inner in graph.nodes if inner.op_type != INPUT]
        return max([Effect.FRESH if node.op_type in _RANDOM else Effect.PURE, *inner])

    def result_types(self, node: Node) -> list[Type]:
        schema = self.schema_of(node)
        if schema is None or not schema.outputs or node.subgraphs:
            return [Type()] * len(node.outputs)
        given = dict(schema.variables(node.inputs))
        if "classlabels_strings" in schema.attr_kinds and node.op_type.endswith("Classifier"):
            given[schema.outputs[0]] = Type(dtypes.string if node.attrs.get("classlabels_strings") else dtypes.int64)

        def result(variable: str) -> Type:
            if variable in given:
                return codec.without_shape(given[variable])
            names = schema.type_names(variable)
            if all(name.startswith("seq(") for name in names):
                return Type(kind=Kind.SEQUENCE)
            return Type(_SCHEMA_DTYPES.get(names[0], dtypes.unknown)) if len(names) == 1 else Type()

        return [result(schema.outputs[min(i, len(schema.outputs) - 1)]) for i in range(len(node.outputs))]

    def make_node(
        self, graph: Graph, op_type: str, domain: str, inputs: list[Value | None], attrs: dict[str, Any], outputs: int
    ) -> Node:
        while inputs and inputs[-1] is None:
            inputs.pop()
        opset = graph.model.opsets.get(domain, 0)
        schema = self.schema(op_type, domain, opset)
        if schema is None and domain:
            return Node(op_type, "", inputs, attrs, outputs, domain)
        if schema is None or schema.deprecated:
            raise Final(f"opset {opset} has no {op_type}")
        if opset < NEGATIVE_AXES_SINCE and not domain and inputs and (data := inputs[0]):
            _count_from_front(attrs, data, added=op_type == "OneHot")
        for name, value in attrs.items():
            require(name in schema.attr_kinds, f"{op_type} has no {name} in opset {opset}")
            if isinstance(value, DType):
                require(value in codec.DTYPE_CODES, f"ONNX has no {value}")
                attrs[name] = codec.DTYPE_CODES[value]
            elif isinstance(value, int):
                attrs[name] = float(value) if schema.attr_kinds[name] == codec.FLOAT else int(value)
        for variable, kind in schema.variables(inputs):
            if kind.kind is Kind.TENSOR and kind.dtype is not dtypes.unknown:
                require(schema.runs_on(variable, kind.dtype), f"opset {opset} has no {op_type} for {kind.dtype}")
        attrs = {
            name: value for name, value in attrs.items() if comparable(schema.defaults.get(name)) != comparable(value)
        }
        return Node(op_type, "", inputs, attrs, outputs, domain)

    def check_constant(self, graph: Graph, dtype: DType) -> None:
        model = graph.model
        # Where there are no initializers, it must be a Constant node.
        is_node = graph is not model.graph and (model.version or 4) < 4
        schema = self.schema("Constant" if is_node else "Identity", "", model.opsets.get("", 0))
        if schema and not schema.allows(schema.outputs[0], dtype):
            raise Decline(f"opset {model.opsets['']} has no {dtype} constant here")

    def make_constant(self, tensor: Tensor) -> Node:
        require(tensor.dtype in codec.DTYPE_CODES, f"ONNX has no {tensor.dtype}")
        return Node(INITIALIZER, attrs={"value": tensor}, domain=STRUCTURAL)

    def make_input(self, graph: Graph, kind: Type) -> Node:
        require(kind.kind is not Kind.TENSOR or kind.dtype in codec.DTYPE_CODES, f"ONNX has no {kind.dtype}")
        return Node(INPUT, attrs={"type": kind}, domain=STRUCTURAL)

    def give_default(self, b: Builder, new_input: Node, default: Tensor) -> None:
        new_input.attrs = {**new_input.attrs, "default": default}

    def draws(self, node: Node) -> bool:
        return not node.domain and node.op_type in _RANDOM and (node.op_type != "Dropout" or len(node.inputs) > 2)

    def seed_attrs(self, node: Node, seed: int) -> dict[str, Any]:
        return {} if node.attrs.get("seed") else {"seed": seed if node.op_type == "Dropout" else float(seed)}

    def noted_types(self, graph: Graph) -> Callable[[Value], Type]:
        records = {}
        if graph.envelope is not None:
            listed = graph.envelope.shell.payloads.get(GRAPH_VALUE_INFO, ())
            records = {wire.name_of(record): record for record in listed} | graph.envelope.outputs

        def noted(value: Value) -> Type:
            info = wire.parse(codec.messages.ValueInfoProto, records.get(value.name, b""))
            kind = codec.decode_type(info.type, value.name)
            return codec.without_shape(kind) if graph.stale_notes else kind

        return noted

    def declare_outputs(self, graph: Graph, types_at: Callable[[list[Value]], Mapping[Value, Type]]) -> None:
        if graph.envelope is not None:
            new = [pin.value for pin in graph.outputs if pin.name not in graph.envelope.outputs]
            for value, kind in types_at(new).items():
                record = codec.messages.ValueInfoProto(name=value.name, type=codec.encode_type(kind))
                graph.envelope.outputs[value.name] = record.SerializeToString()

    def rename_ports(self, graph: Graph, names: Mapping[str, str]) -> None:
        for records in (graph.envelope.inputs, graph.envelope.outputs) if graph.envelope is not None else ():
            records.update({new: records.pop(old) for old, new in names.items() if old in records})

    def retype_output(self, graph: Graph, name: str, dtype: DType) -> None:
        if graph.envelope is not None and name in graph.envelope.outputs:
            info = wire.parse(codec.messages.ValueInfoProto, graph.envelope.outputs[name])
            info.type.tensor_type.elem_type = codec.encode_dtype(dtype)
            graph.envelope.outputs[name] = info.SerializeToString()

    def strip_metadata(self, model: Model) -> list[str]:
        from gir.dialects.onnx.format import metadata

        metadata.strip(model)
        return []

    def set_metadata(self, model: Model, entries: Mapping[str, str], format: Format) -> None:
        from gir.dialects.onnx.format import metadata

        metadata.set_entries(model, entries)


def _count_from_front(attrs: dict[str, Any], data: Value, added: int) -> None:
    if attrs.get("axis", 0) < 0:
        attrs["axis"] += data.rank + added
    if min(attrs.get("axes") or [0]) < 0:
        attrs["axes"] = tuple(axis % data.rank for axis in attrs["axes"])


onnx = Onnx()
