"""Nodes as the tensors and operators of one subgraph."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from gir import dtypes
from gir.dialects.tflite.format import operators, schema, tensors
from gir.dialects.tflite.format.operators import CONSTANT, IDENTITY, IGNORE_LEVELS, PASS_BYTES, Code, builtin
from gir.dialects.tflite.format.schema import UNKNOWN, Table
from gir.dialects.tflite.format.tensors import BLOCK_OPERANDS, INPUT_LEVELS, OUTPUT_LEVELS, levels_at
from gir.dialects.tflite.format.versions import version_for
from gir.dialects.tflite.format.writing import Outside
from gir.dialects.tflite.state import is_variable
from gir.errors import GirError
from gir.exporters.tflite import first_sizes
from gir.exporters.tflite.entries import Part
from gir.exporters.tflite.numbering import Numbering
from gir.ir.attributes import FunctionRef, comparable
from gir.ir.node import INPUT, STRUCTURAL, Node, Value
from gir.ir.tensor import Tensor
from gir.ir.types import Type
from gir.ops.quantized import Levels

_ABSENT = -1
_OWN_NOTES = ("type", "version", "lacks_options", "intermediates")


class SubgraphWriter:
    """A file has one quantization for each tensor, where here each reader has its own. If they disagree, as after
    equal weights were merged, the value becomes several tensors."""

    def __init__(self, numbering: Numbering, part: Part, index: int) -> None:
        self._numbering, self._graph = numbering, part.graph
        self._names = part.graph.envelope.names if part.graph.envelope else {}
        self._earlier = earlier = numbering.earlier and numbering.earlier.root["subgraphs"][index]
        labels = numbering.earlier.labels[index] if numbering.earlier else ()
        self._places = {label: place for place, label in enumerate(labels)}
        self._tensors: list[Table] = [{}] * len(labels)
        self._operators: list[Table] = []
        self._written: dict[Value, tuple[int, Levels | None]] = {}
        self._variants: dict[tuple[Value, Hashable], int] = {}

        is_new = not part.function and not any(tensors.NOTED in value.node.attrs for value in part.inputs)
        self._first_sizes = first_sizes.first_sizes(part.graph) if is_new else {}
        inputs = list(map(self.index, part.inputs))
        if not earlier and _may_not_fit(part):
            self._add_deferral()
        for node in part.nodes:
            if node.domain != STRUCTURAL:
                self._add_operator(node)
            elif earlier or not node.output.uses:
                self.index(node.output)
        table: Table = {key: part.fields[key] for key in ("name", "debug_metadata_index") if key in part.fields}
        table |= {"inputs": inputs, "outputs": list(map(self.index, part.outputs))}
        table |= {"tensors": self._tensors, "operators": self._operators}
        self.table = table if earlier is None else numbering.without_blanks(table, earlier)

    # Tensors

    def index(self, value: Value) -> int:
        if value not in self._written:
            levels = self._own_levels(value)
            self._written[value] = self._add_tensor(value, levels), levels
        return self._written[value][0]

    def _own_levels(self, value: Value) -> Levels | None:
        node = value.node
        levels = levels_at(node, OUTPUT_LEVELS, value.index)
        if self._earlier is not None:
            return levels
        if not value.dtype.is_integer:
            return None
        source = node.inputs[0] if node.inputs else None
        if levels is None and node.op_type in PASS_BYTES and source in self._written:
            levels = self._written[source][1]
        if levels is None and node.op_type in (INPUT, CONSTANT, "CAST", *PASS_BYTES):
            levels = next(filter(None, (levels_at(reader, INPUT_LEVELS, place) for reader, place in value.uses)), None)
        return levels

    def _operand(self, node: Node, position: int) -> int:
        if (value := node.inputs[position]) is None:
            return _ABSENT
        if position in operators.STATE_AT.get(node.op_type, ()) and self._needs_variable(value):
            return self._add_variable(value)
        wanted = levels_at(node, INPUT_LEVELS, position)
        if wanted is None and (node.op_type in PASS_BYTES or node.op_type in IGNORE_LEVELS):
            return self.index(value)
        own = self._written[value][1] if value in self._written else self._own_levels(value)
        if wanted is own or self._earlier is not None or comparable(wanted) == comparable(own):
            return self.index(value)
        if (key := (value, comparable(wanted))) not in self._variants:
            is_first = value not in self._written and not value.pins and value.node.op_type == CONSTANT
            self._variants[key] = index = self._add_tensor(value, wanted, "" if is_first else f"_{len(self._tensors)}")
            if value.node.op_type != CONSTANT:
                self._tensors[index]["buffer"] = 0
                self._add_copy(value, index)
            elif is_first:
                self._written[value] = index, wanted
        return self._variants[key]

    def _add_tensor(self, value: Value, levels: Levels | None, suffix: str = "") -> int:
        node, label = value.node, value.name
        table = dict(tensors.entry(node, tensors.NOTED, value.index, ()))
        if self._earlier is None:
            table = self._with_type(table, value)
        if (name := self._names.get(label, label)) is not None:
            table["name"] = name + suffix
        if levels is not None:
            tensors.put_levels(table, levels)
        if node.domain == STRUCTURAL and node.inputs:
            blocks = dict(zip(BLOCK_OPERANDS, (self.index(x) if x else _ABSENT for x in node.inputs), strict=True))
            kind, details = table["quantization"]["details"]
            table["quantization"] = table["quantization"] | {"details": (kind, details | blocks)}
        held = node.attrs.get("value", node.attrs.get("data")) if node.domain == STRUCTURAL else None
        return self._place(table, held, self._places[label] if self._earlier else None)

    def _with_type(self, noted: Table, value: Value) -> Table:
        """What the file said stays, unless it may no longer hold."""
        kind = value.type
        is_stale = self._graph.stale_notes and kind.shape is not None
        if noted and not is_stale and not tensors.declared_type(noted).contradicts(kind):
            return noted
        dtype = noted.get("type", dtypes.float32) if noted and kind.dtype is dtypes.unknown else kind.dtype
        if isinstance(dtype, dtypes.DType) and not schema.has_dtype(dtype):
            raise GirError(f"nothing was written, because {value.name!r} is a {kind}, which TFLite cannot hold")
        rest = {key: item for key, item in noted.items() if key not in ("shape_signature", "has_rank")}
        return rest | {"type": dtype} | tensors.shape_fields(kind, noted.get("shape") or self._first_shape(kind))

    def _first_shape(self, kind: Type) -> tuple[int, ...]:
        known = (kind.shape or ()) if self._first_sizes else ()
        return tuple(max(first_sizes.at(dim, self._first_sizes) or 1, 1) for dim in known)

    def _place(self, table: Table, held: Tensor | None = None, place: int | None = None) -> int:
        data = b"" if held is None else tensors.payload(held)
        if place is None:
            place = len(self._tensors)
            self._tensors.append(table)
        earlier = self._earlier["tensors"][place].get("buffer", 0) if self._earlier else None
        self._tensors[place] = table | {"buffer": self._numbering.buffer(data, earlier, owner=held)}
        return place

    # Operators

    def _add_copy(self, source: Value, result: int) -> None:
        index, shape = self.index(source), source.type.static_shape
        table = {"type": dtypes.int32, "name": f"{source.name}/shape_{result}"}
        table |= tensors.shape_fields(Type(dtypes.int32, [None if source.shape is None else source.rank]))
        sizes = self._place(table, None if shape is None else Tensor.of(shape, dtypes.int32))
        if shape is None:
            options = {"builtin_options": ("ShapeOptions", {"out_type": dtypes.int32})}
            self._append(Code("SHAPE"), [index], [sizes], options)
        self._append(Code("RESHAPE"), [index, sizes], [result], {})

    def _needs_variable(self, state: Value) -> bool:
        return self._earlier is None and not is_variable(state) and state.dtype is dtypes.float32

    def _add_variable(self, first: Value) -> int:
        """A variable tensor that is set to this value on every call, for a fused layer to change in place.

        Any plainer copy would be made only once of a constant, or share its input's memory. This one has another
        variable choose between the value and itself.
        """

        def variable(role: str, kind: Type) -> int:
            return self._add_scratch(f"{first.name}/{role}", kind, is_variable=True)

        choice, state = variable("choice", Type(dtypes.bool_, (1,))), variable("state", first.type)
        self._append(Code("SELECT_V2"), [choice, self.index(first), self.index(first)], [state], {})
        return state

    def _add_deferral(self) -> None:
        """The runtime checks the sizes in every subgraph beforehand, but stops at a result that it cannot size."""
        one, some = Type(dtypes.int32, (1,)), Type(dtypes.int32, [None])
        given = self._add_scratch("deferral", one, Tensor.of([0], dtypes.int32))
        results = [self._add_scratch("deferral", kind) for kind in (some, one)]
        options = {"builtin_options": ("UniqueOptions", {"idx_out_type": dtypes.int32})}
        self._append(Code("UNIQUE"), [given], results, options)

    def _add_scratch(self, name: str, kind: Type, held: Tensor | None = None, **fields: Any) -> int:
        table = {"type": kind.dtype, "name": f"{name}_{len(self._tensors)}", **fields}
        return self._place(table | tensors.shape_fields(kind), held)

    def _append(self, code: Code, inputs: Sequence[int], outputs: Sequence[int], fields: Table) -> None:
        earlier = self._earlier["operators"][len(self._operators)] if self._earlier else None
        number = self._numbering.code(code, earlier.get("opcode_index", 0) if earlier is not None else None)
        ends = {"inputs": inputs, "outputs": outputs}
        ends = ends if earlier is None else self._numbering.without_blanks(ends, earlier)
        self._operators.append({"opcode_index": number, **ends, **fields})

    def _add_operator(self, node: Node) -> None:
        if node.op_type == IDENTITY and not node.domain and (source := node.inputs[0]):
            self.index(source)
            return self._add_copy(source, self.index(node.output))
        note = node.attrs.get(operators.NOTED, {})
        note = note if note.get("type") == node.op_type else {}
        version = note.get("version", 1)
        if not note or node.changed_attrs is not None:
            version = max(version, version_for(node))
        fields = {key: value for key, value in note.items() if key not in _OWN_NOTES}
        fields |= self._options(node, note)
        inputs = [self._operand(node, position) for position in range(len(node.inputs))]
        if "intermediates" in note:
            inner = note["intermediates"]
            places = self._earlier["operators"][len(self._operators)]["intermediates"] if self._earlier else None
            fields["intermediates"] = list(map(self._place, inner, [None] * len(inner), places or [None] * len(inner)))
        outputs = [_ABSENT if value.label == "" else self.index(value) for value in node.outputs]
        self._append(Code(node.op_type, node.domain, version), inputs, outputs, fields)

    def _options(self, node: Node, note: Table) -> Table:
        attrs = node.attrs
        if (large := attrs.get("large_custom_options")) is not None:
            return {"large_custom_options_offset": Outside(large.payload()), "large_custom_options_size": large.size}
        if node.domain:
            return {"custom_options": attrs["custom_options"]} if "custom_options" in attrs else {}
        if (facts := builtin(node.op_type)) is None or not facts.options:
            return {}
        options = {field.name: attrs[name] for name, field in facts.fields.items() if name in attrs}
        for name in facts.subgraphs.intersection(attrs):
            options[facts.fields[name].name] = self._subgraph_number(attrs[name])
        if UNKNOWN in attrs:
            options[UNKNOWN] = attrs[UNKNOWN]
        return {} if note.get("lacks_options") and not options else {facts.union: (facts.options, options)}

    def _subgraph_number(self, reference: Any) -> Any:
        if type(reference) is tuple:
            return tuple(map(self._subgraph_number, reference))
        if not isinstance(reference, FunctionRef) or reference.name not in self._numbering.functions:
            raise GirError(f"nothing was written, because an operator runs {reference!r}, which is not a function")
        return self._numbering.functions[reference.name]


def _may_not_fit(part: Part) -> bool:
    """Whether it is a branch or a loop's body that may be given sizes that it cannot run on, where it does not run."""
    owner, working = part.graph.owner, [node for node in part.nodes if node.domain != STRUCTURAL]
    if owner is None or not working or working[0].op_type == "UNIQUE":
        return False
    if all(value.type.static_shape is not None for value in part.inputs if value.uses):
        return False
    if owner.op_type == "IF":
        return any(len(node.inputs) > 1 or node.op_type in ("SQUEEZE", "UNPACK") for node in working)
    return owner.op_type == "WHILE" and any(node.op_type in ("ARG_MAX", "ARG_MIN") for node in working)  # Of nothing.
