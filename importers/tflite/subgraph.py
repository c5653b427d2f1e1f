"""The tensors and operators of one subgraph, as nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from gir import dtypes
from gir.dialects.tflite.format import operators, schema, tensors
from gir.dialects.tflite.format.envelope import HOME
from gir.dialects.tflite.format.operators import CONSTANT, PACKED, UNWRITTEN, VARIABLE, builtin
from gir.dialects.tflite.format.reading import Reader, damaged
from gir.dialects.tflite.format.schema import IDENTIFIER, UNKNOWN, Table
from gir.dialects.tflite.format.tensors import BLOCK_OPERANDS, INPUT_LEVELS, OUTPUT_DTYPES, OUTPUT_LEVELS
from gir.errors import GirError
from gir.io.storage import Stored
from gir.ir.attributes import FunctionRef
from gir.ir.graph import Graph
from gir.ir.node import INPUT, STRUCTURAL, Node, Value
from gir.ir.tensor import Tensor

T = TypeVar("T")
_ABSENT = -1


def at(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise damaged(f"it names {what} {index}, and has {len(items)}")
    return items[index]


def _as_tensor(data: Stored) -> Tensor:
    return Tensor(dtypes.uint8, (len(data),), data)


class Shared:
    """What the subgraphs of a file have in common."""

    def __init__(self, reader: Reader, root: Table, functions: list[str], has_several_entries: bool) -> None:
        self.reader, self.functions, self.has_several_entries = reader, functions, has_several_entries
        self.codes = list(map(operators.read_code, root.get("operator_codes", ())))
        self.has_outside_buffers = False
        self.obstacle = ""
        self._buffers = list(map(self._contents, root.get("buffers", ())))
        # Files from before `has_rank` cannot tell a scalar from a tensor of any rank.
        self.states_ranks = any("has_rank" in table for part in root["subgraphs"] for table in part.get("tensors", ()))

    def _contents(self, buffer: Table) -> Stored:
        if buffer.get("offset", 0) > 1:
            self.has_outside_buffers = True
            return self.reader.range(buffer["offset"], buffer.get("size", 0))
        data: Stored = buffer.get("data", b"")
        return data

    def buffer(self, index: int) -> Stored:
        return at(self._buffers, index, "buffer") if index or self._buffers else b""

    def function(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return tuple(map(self.function, index))
        if not (name := at(self.functions, index, "subgraph")):
            raise GirError(f"an operator runs subgraph {index}, which callers enter too; gir cannot hold that")
        return FunctionRef(name)


class SubgraphReader:
    def __init__(self, shared: Shared, graph: Graph, table: Table, index: int) -> None:
        self.graph, self.index, self._shared = graph, index, shared
        self.fields = {key: table[key] for key in ("name", "debug_metadata_index") if key in table}
        self._home = {HOME: index} if shared.has_several_entries and graph is graph.model.graph else {}
        self._read = table.get("tensors", ())
        self._tensors = [{k: v for k, v in tensor.items() if k not in ("name", "buffer")} for tensor in self._read]
        self._levels = list(map(tensors.take_levels, self._tensors))
        self._values: list[Value | None] = [None] * len(self._tensors)
        self._labels: dict[str, None] = {}

        listed = table.get("operators", ())
        nodes = list(map(self._operator, listed))
        inputs = table.get("inputs", ())
        sources = [self._source(position, is_input=True) for position in dict.fromkeys(inputs)]
        inner = {position for operator in listed for position in operator.get("intermediates", ())}
        idle = (position for position, value in enumerate(self._values) if value is None and position not in inner)
        sources += map(self._source, idle)
        for node in sources:
            self._wire_blocks(node)
            graph.add(node)
        for node, operator in zip(nodes, listed, strict=True):
            node.inputs = tuple([None if i == _ABSENT else self.value(i) for i in operator.get("inputs", ())])
            graph.add(node)

        self.inputs, self.outputs = list(map(self.value, inputs)), list(map(self.value, table.get("outputs", ())))
        graph.inputs += self.inputs
        self.labels = tuple(value.name if value else "" for value in self._values)

    def value(self, position: int) -> Value:
        if (value := at(self._values, position, "tensor")) is None:
            raise damaged(f"tensor {position} is inside an operator, and is used outside it")
        return value

    def _node(self, op_type: str, domain: str, attrs: dict[str, Any], results: Sequence[int]) -> Node:
        node = Node(op_type, "", (), attrs, len(results), domain)
        node.raw = IDENTIFIER  # Its bytes lie all over the file, so its attributes hold what they say.
        noted = []
        for value, position in zip(node.outputs, results, strict=True):
            value.label = "" if position == _ABSENT else self._define(value, position)
            noted.append({} if position == _ABSENT else self._tensors[position])
        attrs[tensors.NOTED] = tuple(noted)
        self._note_levels(attrs, OUTPUT_LEVELS, results)
        attrs.update(self._home)
        return node

    def _define(self, value: Value, position: int) -> str:
        """Its label: the tensor's name, unless that is missing, taken or not UTF-8."""
        if at(self._values, position, "tensor") is not None:
            raise GirError(f"tensor {position} of subgraph {self.index} is written twice, which gir cannot hold")
        self._values[position] = value
        label = name = self._read[position].get("name")
        if name and not name.isascii():
            label = schema.text_bytes(name).decode(errors="replace")
        while not label or label in self._labels or self.graph.has_name(label):
            label = f"{label or ''}#{position}"
        if label != name:
            self.graph.envelope.names[label] = name
        self._labels[label] = None
        return str(label)

    def _note_levels(self, attrs: dict[str, Any], attr: str, positions: Sequence[int]) -> None:
        levels = [() if i == _ABSENT else at(self._levels, i, "tensor") or () for i in positions]
        if any(levels):
            attrs[attr] = tuple(levels)

    def _data(self, position: int) -> Stored:
        return self._shared.buffer(at(self._read, position, "tensor").get("buffer", 0))

    def _source(self, position: int, is_input: bool = False) -> Node:
        data, table = self._data(position), self._tensors[position]
        op_type, attrs = UNWRITTEN, {}
        if is_input:
            op_type, attrs = INPUT, {"type": tensors.declared_type(table, not self._shared.states_ranks)}
        elif (tensor := tensors.plain_values(table, data)) is not None:
            return self._node(CONSTANT, STRUCTURAL, {"value": tensor}, [position])
        elif table.get("is_variable"):
            op_type = VARIABLE
        elif data or "sparsity" in table or table.get("external_buffer"):
            op_type = PACKED
        return self._node(op_type, STRUCTURAL, attrs | ({"data": _as_tensor(data)} if data else {}), [position])

    def _wire_blocks(self, node: Node) -> None:
        """Weights that are quantized in blocks have their scales and zero points in other tensors."""
        if (details := tensors.block_details(node.attrs[tensors.NOTED][0])) is not None:
            positions = (details.get(name, 0) for name in BLOCK_OPERANDS)
            node.inputs = tuple(None if position == _ABSENT else self.value(position) for position in positions)

    def _operator(self, table: Table) -> Node:
        op_type, domain, version = at(self._shared.codes, table.get("opcode_index", 0), "operator code")
        note = {key: value for key, value in table.items() if key not in ("opcode_index", "inputs", "outputs")}
        attrs = self._custom_options(note) if domain else self._options(op_type, note)
        if "intermediates" in note:
            inner = (at(self._read, position, "tensor") for position in note["intermediates"])
            note["intermediates"] = tuple({k: v for k, v in tensor.items() if k != "buffer"} for tensor in inner)
        attrs[operators.NOTED] = note | {"type": op_type, "version": version}
        if op_type not in operators.IGNORE_LEVELS:
            self._note_levels(attrs, INPUT_LEVELS, table.get("inputs", ()))
        node = self._node(op_type, domain, attrs, results := table.get("outputs", ()))
        attrs[OUTPUT_DTYPES] = tuple(map(tensors.dtype_of, attrs[tensors.NOTED]))
        for position, noted in zip(results, attrs[tensors.NOTED], strict=True):
            if position != _ABSENT and (self._data(position) or tensors.block_details(noted) is not None):
                self._shared.obstacle = f"the result of a {op_type} has data or scales of its own"
        return node

    def _custom_options(self, note: Table) -> dict[str, Any]:
        if note.get("large_custom_options_offset", 0) > 1:
            place = note.pop("large_custom_options_offset"), note.pop("large_custom_options_size", 0)
            return {"large_custom_options": _as_tensor(self._shared.reader.range(*place))}
        return {"custom_options": note.pop("custom_options")} if "custom_options" in note else {}

    def _options(self, op_type: str, note: Table) -> dict[str, Any]:
        """The runtime ignores a table that is not the operator's own, so such a one stays a note."""
        if (facts := builtin(op_type)) is None or not facts.options:
            return {}
        if note.get(facts.union, ("",))[0] != facts.options:
            note["lacks_options"] = True
            return {}
        options = note.pop(facts.union)[1]
        attrs = {name: options[field.name] for name, field in facts.fields.items() if field.name in options}
        for name in facts.subgraphs:
            attrs[name] = self._shared.function(attrs.get(name, facts.defaults.get(name, ())))
        return attrs | ({UNKNOWN: options[UNKNOWN]} if UNKNOWN in options else {})
