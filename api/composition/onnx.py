"""What joining two ONNX models takes beyond their nodes: opsets, size labels, declarations, metadata, data files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gir.api.composition.joining import free_name
from gir.api.composition.parts import Joiner
from gir.api.composition.sources import Port
from gir.dialects.onnx.dialect import onnx
from gir.dialects.onnx.format import codec
from gir.dialects.onnx.format import envelope as fields
from gir.dialects.onnx.format.codec import messages
from gir.dialects.onnx.format.envelope import FunctionEnvelope, GraphEnvelope, function_key, short_domain
from gir.errors import GirError
from gir.io import wire
from gir.io.storage import Span, Stored
from gir.ir.graph import Graph
from gir.ir.model import DEFAULT_OPSET, OLDEST_OPSET, Model
from gir.ir.node import Node, Value
from gir.passes.onnx.opset import spelled_alike
from gir.text import listed


class OnnxJoiner(Joiner):
    @staticmethod
    def opsets_to_try(models: Iterable[Model]) -> Sequence[int | None]:
        """The newer one first, since every operator has a later form more surely than an earlier one."""
        own = [model.opsets.get("", 0) if model.dialect is onnx else None for model in models]
        known = sorted((opset for opset in own if opset is not None), reverse=True)
        if None in own:
            return list(dict.fromkeys([max(opset, OLDEST_OPSET) for opset in known] + [DEFAULT_OPSET]))
        return known[:1] if len({*known}) == 1 else list(dict.fromkeys(max(opset, OLDEST_OPSET) for opset in known))

    def reconcile(self, connected: Mapping[Value, Value]) -> None:
        for part in (self.first, self.second):
            _declare_all(part.model.graph)
        self._agree_on_domains()
        self._separate_labels(connected)
        # Names are about to change, so from here on records go by their values.
        self._records = [_Records(part.model.graph) for part in (self.first, self.second)]

    def _agree_on_domains(self) -> None:
        first, second = self.first.model, self.second.model
        for domain, theirs in second.opsets.items():
            ours = first.opsets.setdefault(domain, theirs)
            if domain and ours != theirs:
                fitting = (v for v in (max(ours, theirs), min(ours, theirs)) if _fits(first, second, domain, v))
                if (version := next(fitting, None)) is None:
                    raise GirError(
                        f"{self.first.source.title} uses version {ours} of the domain {domain!r}, and "
                        f"{self.second.source.title} version {theirs}; gir cannot tell that their operators mean the "
                        "same in both, so export the models with one version"
                    )
                first.opsets[domain] = second.opsets[domain] = version
                for body in (*first.functions.values(), *second.functions.values()):
                    body.edited = True  # So that it declares the new version.
                self.notes.append(
                    f"the models have versions {ours} and {theirs} of {domain!r}; the result has {version}"
                )

    def _separate_labels(self, connected: Mapping[Value, Value]) -> None:
        """ONNX Runtime shares buffers between tensors whose sizes have one label, and fails if they then differ."""
        first, second = self.first.model, self.second.model
        ours, theirs = ({label for record in _all_records(m) for label in _labels(record)} for m in (first, second))
        kept = {size for shape in self.second.source.shapes.values() for size in shape}
        for taken, given in connected.items():
            needs, has = second.graph.envelope.inputs.get(taken.name), first.graph.envelope.outputs.get(given.name)
            inferred = [getattr(size, "name", None) for size in given.shape or ()]
            for labels in (inferred, _labels(has or b"")):
                kept.update(a for a, b in zip(_labels(needs or b""), labels, strict=False) if a == b)
        in_use = ours | theirs
        names = {label: free_name(label, in_use) for label in sorted((ours & theirs) - kept - {""})}
        for graph in second.graphs() if names else ():
            _relabel(graph, names)
        if names:
            changes = listed([f"{old!r} is now {new!r}" for old, new in names.items()], quote=False)
            self.notes.append(
                f"both models use size labels that no connection shows to be equal; the second's {changes}"
            )

    def rename_functions(self, names: Mapping[str, str]) -> None:
        model = self.second.model
        for node in model.nodes():
            if new := names.get(function_key(node.domain, node.op_type)):
                node.graph.set_op_type(node, new.partition("::")[2])
        for old, new in names.items():
            if envelope := model.functions[old].envelope:
                envelope.shell.message.name, _, overload = new.partition("::")[2].partition(":")
                if overload:
                    envelope.shell.message.overload = overload

    def finish(self, copies: Mapping[Node, Node], values: Mapping[Value, Value], outputs: Mapping[str, Port]) -> None:
        model, other = self.first.model, self.second.model
        envelope = model.graph.envelope
        envelope.inputs, envelope.outputs, envelope.initializers = {}, {}, {}
        envelope.shell.payloads = defaultdict(list)
        self._records[0].restore(envelope, {})
        self._records[1].restore(envelope, values)
        model.version = max(model.version or 0, other.version or 0) or None
        if model.envelope is None:
            model.envelope = other.envelope
        elif other.envelope is not None:
            self._merge_descriptions(model.envelope.shell.message, other.envelope.shell.message)
            self._merge_data_files(model.envelope, other.envelope)

    def _merge_descriptions(self, ours: Any, theirs: Any) -> None:
        declared = {short_domain(entry.domain) for entry in ours.opset_import}
        ours.opset_import.extend(entry for entry in theirs.opset_import if short_domain(entry.domain) not in declared)
        graph, other = (part.model.graph.envelope.shell.message for part in (self.first, self.second))
        for kept, added in ((ours, theirs), (graph, other)):
            if added.doc_string and added.doc_string != kept.doc_string:
                kept.doc_string = "\n\n".join(filter(None, (kept.doc_string, added.doc_string)))
            known = {entry.key: entry.value for entry in kept.metadata_props}
            taken = {*known, *(entry.key for entry in added.metadata_props)}
            for entry in added.metadata_props:
                if entry.key not in known:
                    kept.metadata_props.append(entry)
                elif entry.value != known[entry.key]:
                    kept.metadata_props.add(key=(key := free_name(entry.key, taken)), value=entry.value)
                    self.notes.append(f"both models have the metadata {entry.key!r}; the second's is now {key!r}")
        # These name tensors, which may have been renamed or connected.
        fields_of = {"training_info": (ours, theirs), "quantization_annotation": (graph, other)}
        for field, (kept, added) in fields_of.items():
            if getattr(kept, field) or getattr(added, field):
                kept.ClearField(field)
                self.notes.append(f"the result has no {field}, since that described one model alone")

    def _merge_data_files(self, ours: Any, theirs: Any) -> None:
        """Both may call their data file `model.data`. The result gets a file of its own, so any distinct names do."""
        missing = [{where.location for where in e.externals.values()} - e.data_files.keys() for e in (ours, theirs)]
        if both := sorted(missing[0] & missing[1]):
            raise GirError(f"both models lack a data file named {both[0]!r}; put each one's beside it")
        files: dict[str, Span] = {}
        externals = {}
        for side, envelope in enumerate((ours, theirs)):
            names = {location: f"{side}/{location}" for location in envelope.data_files}
            files |= {names[location]: file for location, file in envelope.data_files.items()}
            for tensor, where in envelope.externals.items():
                externals[tensor] = where._replace(location=names.get(where.location, where.location))
        ours.data_files, ours.externals = files, externals


JOINER = OnnxJoiner


class _Records:
    """What a main graph's file says of its values."""

    def __init__(self, graph: Graph) -> None:
        envelope: GraphEnvelope = graph.envelope

        def by_value(records: Iterable[tuple[str, Any]]) -> list[tuple[Value, str, Any]]:
            return [(value, name, record) for name, record in records if (value := graph.find_value(name))]

        notes = () if graph.stale_notes else envelope.shell.payloads.get(fields.GRAPH_VALUE_INFO, ())
        noted = by_value((wire.name_of(record), record) for record in notes)
        self._notes = [(value, name, _without_doubtful_sizes(record, value)) for value, name, record in noted]
        self._inputs, self._outputs = by_value(envelope.inputs.items()), by_value(envelope.outputs.items())
        self._initializers = by_value(envelope.initializers.items())

    def restore(self, envelope: GraphEnvelope, heirs: Mapping[Value, Value]) -> None:
        """Say the same of what stands for those values. What has been said of one already prevails."""
        for records, into in ((self._inputs, envelope.inputs), (self._outputs, envelope.outputs)):
            for value, name, record in records:
                if (heir := heirs.get(value, value)).node.alive:
                    into.setdefault(heir.name, _named(record, name, heir.name))
        for value, name, record in self._initializers:
            if heirs.get(value, value).name == name:
                envelope.initializers.setdefault(name, record)
        notes = envelope.shell.payloads[fields.GRAPH_VALUE_INFO]
        noted = set(map(wire.name_of, notes))
        for value, name, record in self._notes:
            heir = heirs.get(value, value)
            if heir.node.alive and heir.name not in noted and heir.node.op_type == value.node.op_type:
                notes.append(_named(record, name, heir.name))


def _without_doubtful_sizes(record: Stored, value: Value) -> Stored:
    """A stale size may do no harm in its own model, but the runtime would share a buffer with the other's by it."""
    info = wire.parse(messages.ValueInfoProto, record)
    pairs = zip(_dims(info.type), value.shape or (), strict=False)
    doubtful = [dim for dim, size in pairs if dim.HasField("dim_value") and dim.dim_value != size]
    for dim in doubtful:
        dim.ClearField("dim_value")
    return bytes(info.SerializeToString()) if doubtful else record


def _named(record: Stored, old: str, new: str) -> Stored:
    if old == new:
        return record
    info = wire.parse(messages.ValueInfoProto, record)
    info.name = new
    return bytes(info.SerializeToString())


def _declare_all(graph: Graph) -> None:
    """Put down what is known of its inputs and outputs, which after a conversion is more than inference would find."""
    envelope = graph.envelope = graph.envelope or GraphEnvelope()

    def record(value: Value) -> bytes:
        return bytes(messages.ValueInfoProto(name=value.name, type=codec.encode_type(value.type)).SerializeToString())

    for value in graph.inputs:
        if value.name not in envelope.inputs or value.node.changed_attrs:
            envelope.inputs[value.name] = record(value)
    for pin in graph.outputs:
        if pin.name not in envelope.outputs or (graph.stale_notes and pin.value.shape is not None):
            envelope.outputs[pin.name] = record(pin.value)


def _fits(first: Model, second: Model, domain: str, version: int) -> bool:
    """Whether each of the domain's operators in them means the same at this version."""

    def fits(node: Node) -> bool:
        model = node.graph.model
        if model.opsets[domain] == version or function_key(domain, node.op_type) in model.functions:
            return True
        before, after = onnx.schema_of(node), onnx.schema(node.op_type, domain, version)
        return bool(before and after and not after.deprecated and spelled_alike(node, before, after))

    return all(fits(node) for model in (first, second) for node in model.nodes() if node.domain == domain)


def _notes_field(graph: Graph) -> int:
    return fields.FUNCTION_VALUE_INFO if isinstance(graph.envelope, FunctionEnvelope) else fields.GRAPH_VALUE_INFO


def _all_records(model: Model) -> Iterator[Stored]:
    for graph in model.graphs():
        if isinstance(envelope := graph.envelope, GraphEnvelope):
            yield from (*envelope.inputs.values(), *envelope.outputs.values())
        yield from envelope.shell.payloads.get(_notes_field(graph), ()) if envelope else ()


def _dims(kind: Any) -> Any:
    """Of a type's message, or of the tensors in it."""
    while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type", "map_type"):
        kind = kind.map_type.value_type if field == "map_type" else getattr(kind, field).elem_type
    return kind.tensor_type.shape.dim


def _labels(record: Stored) -> list[str]:
    dims = _dims(wire.parse(messages.ValueInfoProto, record).type)
    return [dim.dim_param if isinstance(dim.dim_param, str) else "" for dim in dims]


def _relabel(graph: Graph, names: Mapping[str, str]) -> None:
    def relabeled(record: Stored) -> Stored:
        info = wire.parse(messages.ValueInfoProto, record)
        dims = [dim for dim in _dims(info.type) if dim.dim_param in names]
        for dim in dims:
            dim.dim_param = names[dim.dim_param]
        return bytes(info.SerializeToString()) if dims else record

    if (envelope := graph.envelope) is None:
        return
    payloads, field = envelope.shell.payloads, _notes_field(graph)  # Copies of a model share them.
    envelope.shell.payloads = defaultdict(list, {**payloads, field: [*map(relabeled, payloads.get(field, ()))]})
    if isinstance(envelope, GraphEnvelope):
        envelope.outputs = {name: relabeled(record) for name, record in envelope.outputs.items()}
        for value in graph.inputs:
            if (old := envelope.inputs.get(value.name)) and (new := relabeled(old)) is not old:
                envelope.inputs[value.name] = new
                kind = codec.decode_type(wire.parse(messages.ValueInfoProto, new).type, value.name)
                graph.set_attrs(value.node, {"type": kind})
