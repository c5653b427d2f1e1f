"""Lifting the functions of a TensorFlow 2 object graph into the main graph, to be optimized with the signatures.

Each function that users can call becomes an entry point: one more set of pinned inputs and results. `writing`
makes functions of them again.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

from gir import dtypes
from gir.dialects.tf.format import codec
from gir.dialects.tf.format.checkpoint import VALUE_SUFFIX
from gir.dialects.tf.format.envelope import KERAS_METADATA, EntryPoint, LiftedObjects, meta_graph_of
from gir.dialects.tf.format.functions import UNIT_MARKS, library, mark_of
from gir.dialects.tf.format.references import ASSET, FILENAME, SIGNATURE
from gir.dialects.tf.ops import state
from gir.errors import Decline, known, require
from gir.io import formats
from gir.ir.attributes import FunctionRef, ShapeAttr
from gir.ir.graph import Graph
from gir.ir.model import SERVING_KEY, Model
from gir.ir.node import Node, Pin, Value
from gir.ir.tensor import Tensor
from gir.options import Options
from gir.passes.inline import drop_unused_functions, with_callees
from gir.passes.manager.context import Context
from gir.passes.manager.registry import graph_pass
from gir.passes.prune import remove_unneeded_nodes, remove_unused_inputs
from gir.passes.tf.objects import messages as objects
from gir.passes.tf.objects.likeness import Form, Likeness
from gir.text import listed

ENTRY, OBJECT = "entry_point", "object"  # The roles of pins.
_MAX_MAKERS = 100
_WRITERS = ("Assign", "ResourceApply", "ResourceSparseApply", "ResourceScatter")


def heed_options(context: Context, will_lift: bool) -> None:
    """Let go of what the options rule out. An object graph that is not lifted cannot follow a new interface."""
    envelope, options = meta_graph_of(context.model), context.options
    reason = _why_not(context)
    if envelope.lifted is not None and reason is None:
        if _changes_signatures(options):
            _drop_entry_points(context, _beside_signatures(context.model))
    elif envelope.lifted or options.changes_ports or (_changes_signatures(options) and not will_lift):
        drop_object_graph(context, "the signatures change" if reason is None else reason)


def _changes_signatures(options: Options) -> bool:
    return bool(options.signatures or options.input_shapes or options.sizes)


def _why_not(context: Context) -> str | None:
    """Why the result can have no object graph. It is empty where no user would expect one."""
    model, options = context.model, context.options
    target, source = formats.named(options.target_format or "saved_model").message, model.envelope.saved_model
    if target not in ("SavedModel", "MetaGraphDef"):
        return ""
    if options.changes_ports or options.inputs_as or options.outputs_as:
        return "the inputs or outputs change"
    if target != "SavedModel" or source is None or source.has_other_meta_graphs or model.checkpoint is None:
        return "it needs a SavedModel of one metagraph, with its checkpoint"
    return None


def drop_object_graph(context: Context, reason: str) -> None:
    """Leave the model with only its signatures."""
    model, envelope = context.model, meta_graph_of(context.model)
    if (lifted := envelope.lifted) is None:
        _read_state(model)
    else:
        remove_entry_points(model, list(lifted.entry_points))
        for pin in lifted.bound:
            model.graph.unpin(pin)
        for pin in envelope.pins(ASSET):
            pin.keeps = False
    envelope.drop_object_graph()
    if reason:
        context.note(f"the object graph is gone, since {reason}: the result serves its signatures, but not `model(x)`")


def _read_state(model: Model) -> None:
    """Learn what only the object graph says of the main graph's variables and tables."""
    envelope = meta_graph_of(model)
    message = envelope.shell.message.object_graph_def
    if not objects.is_well_formed(message):
        return
    lacks_saver = model.checkpoint and not envelope.shell.message.HasField("saver_def")
    bound = objects.bound_values(model, message)
    unrestored = set(bound) if lacks_saver else _variables_beside_saver(model, bound)
    stored = objects.stored_objects(message, model.checkpoint) if unrestored and model.checkpoint else {}
    for value, number in bound.items():
        makers = [value.node]
        for node in makers:  # In a model that was loaded and saved again, a function makes each table.
            state.name_anonymous_table(node)
            makers += callee.body.nodes if (callee := library.callee(node)) and len(makers) < _MAX_MAKERS else ()
        if value in unrestored and number in stored and stored[number].attributes:
            envelope.stored_by_object[state.state_key(value.node)] = objects.entry_of(stored[number])


def _variables_beside_saver(model: Model, bound: Iterable[Value]) -> set[Value]:
    """For a Keras 3 layer in a `tf.Module`, the saver is given copies of the variables that the functions read."""
    savers = {reader for pin in meta_graph_of(model).pins(FILENAME) if pin.node for reader in pin.node.successors()}
    return {value for value in bound if value.node.op_type == "VarHandleOp" and savers.isdisjoint(value.consumers)}


@graph_pass(dialect="tf")
def lift_functions(context: Context) -> None:
    """Have the functions that a TensorFlow 2 SavedModel offers optimized with its signatures, so that they survive."""
    model, envelope = context.model, meta_graph_of(context.model)
    if not (envelope.has_object_graph and context.outputs_named):
        return
    try:
        if (reason := _why_not(context)) is not None:
            raise Decline(reason)
        lifter = _Lifter(context)
    except Decline as declined:
        drop_object_graph(context, str(declined))
        return
    _read_state(model)
    lifted = lifter.lift()
    for pin in envelope.pins(ASSET):
        pin.keeps = True  # Objects know assets by their places in the list.
    moves = _merge(context, Likeness(model).of_call)
    if _changes_signatures(context.options):
        others = _beside_signatures(model)
        # Keras 2 traces a model anew for its signature, so only the optimized graphs show them to be the same.
        looks = {lifter.looks(name) for name in lifted.entry_points if name not in others}
        lifted.on_trial = [name for name in others if lifter.looks(name) in looks and not lifter.writes(name)]
        _drop_entry_points(context, [name for name in others if name not in lifted.on_trial])
        shapes = {moves.get(name.removesuffix(":0"), name): dims for name, dims in context.options.input_shapes.items()}
        context.options = context.options._replace(input_shapes=shapes)


class _Lifter:
    """Checks that it can be done, and only then changes the model."""

    def __init__(self, context: Context) -> None:
        self._context, self._model = context, context.model
        self._message = message = meta_graph_of(self._model).shell.message.object_graph_def
        require(objects.is_well_formed(message), "it is damaged")
        require(not any(item.registered_saver for item in message.nodes), "an object has a saver of its own")
        require(self._model.functions.keys() >= message.concrete_functions.keys(), "a function is missing")
        self._bound = objects.bound_values(self._model, message)
        self._values = {number: value for value, number in self._bound.items()}
        self._paths: dict[str, str] = {}
        self._trainers: list[str] = []
        self._choose_functions()
        wanted = {number for name in self._paths for number in message.concrete_functions[name].bound_inputs}
        self._support = objects.with_support(message, wanted)
        self._constants = {n: self._constant(n) for n in self._support if self._kind(n) == "constant"}
        unseen = sorted(wanted - self._values.keys())
        require(all(self._kind(n) in ("variable", "constant", "asset", "resource") for n in unseen), "it is damaged")
        stored = objects.stored_objects(message, self._model.checkpoint or {}) if unseen else {}
        self._unseen = {number: objects.entry_of(stored.get(number)) for number in unseen}
        lacking = [number for number in unseen if self._kind(number) == "variable" and not self._unseen[number]]
        require(not lacking, "the checkpoint lacks one of its variables")

    def _kind(self, number: int) -> str:
        return objects.kind_of(self._message.nodes[number])

    def _constant(self, number: int) -> Tensor:
        node = self._model.graph.find_node(self._message.nodes[number].constant.operation)
        return known(node.output.tensor if node and node.outputs else None, "one of its constants")

    def _choose_functions(self) -> None:
        message, served = self._message, objects.signature_traces(self._message)
        keys = sorted(served.keys() & self._model.signatures.keys(), key=lambda key: (key != SERVING_KEY, key))
        self._paths = {served[key]: f"signatures[{key!r}]" for key in keys}
        for number, path in objects.public_functions(message).items():
            for name in objects.traces_of(message.nodes[number]) if not path.startswith("signatures.") else ():
                if objects.is_for_training(message, message.nodes[number], name) and self.writes(name):
                    self._trainers.append(path)
                else:
                    self._paths.setdefault(name, path)
        for name in self._paths:
            body = self._model.functions[name]
            ports = [value.node.attrs["dtype"] for value in body.inputs] + self._results(name)
            fits = len(body.inputs) >= len(message.concrete_functions[name].bound_inputs)
            require(fits and dtypes.unknown not in ports, "one of its functions is damaged")

    def writes(self, name: str) -> bool:
        """Whether a function may change a variable."""
        return any(node.op_type.startswith(_WRITERS) for body in with_callees(self._model, [name]) for node in body)

    def looks(self, name: str) -> Hashable:
        """What a function takes, and which objects it uses."""
        entry = self._model.envelope.lifted.entry_points[name]
        taken = sorted(repr([pin.value.node.attrs.get(attr) for attr in ("dtype", "shape")]) for pin in entry.inputs)
        return tuple(taken), frozenset(self._message.concrete_functions[name].bound_inputs)

    def _results(self, name: str) -> list[Any]:
        results = self._model.functions[name].envelope.shell.message.signature.output_arg
        return [codec.decode_dtype(result.type) for result in results]

    def lift(self) -> LiftedObjects:
        model, envelope, graph = self._model, meta_graph_of(self._model), self._model.graph
        for number, entry in self._unseen.items():
            value = self._values[number] = self._stand_in(number)
            self._bound[value] = number
            if self._kind(number) == "variable":
                envelope.stored_by_object[state.state_key(value.node)] = entry
        lifted = LiftedObjects(type(self._message).FromString(self._message.SerializeToString()), self._constants)
        lifted.as_they_are = [name for n in sorted(self._support) for name in objects.traces_of(self._message.nodes[n])]
        for value, number in self._bound.items():
            if self._kind(number) != "constant":
                lifted.bound[graph.pin(value, OBJECT, keeps=False)] = number
        calls = {node.attrs["f"].name: node for node in self._signature_calls()}
        for name, path in self._paths.items():
            call, body = calls.get(name) or self._call(name), model.functions[name]
            given = call.inputs[: len(call.inputs) - len(self._message.concrete_functions[name].bound_inputs)]
            targets: Sequence[Value | Node] = call.outputs if call.outputs else [call]
            inputs = [graph.pin(value, ENTRY, fixed=False) for value in given if value]
            results = [graph.pin(target, ENTRY, fixed=False) for target in targets]
            lifted.entry_points[name] = EntryPoint(path, body.envelope.shell.copy().message, inputs, results)
        self._forget_gradients()
        self._message = lifted.message
        envelope.shell.message.ClearField("object_graph_def")
        envelope.lifted = lifted
        source = known(envelope.saved_model, "the SavedModel")
        source.serving_only |= any(objects.kind_of(item) == "variable" for item in self._message.nodes)
        if source.files.pop(KERAS_METADATA, None) is not None:
            self._context.note("the result can be called and served, but not loaded as a Keras model or trained")
        if self._trainers:
            trainers = listed(list(dict.fromkeys(self._trainers)))
            self._context.note(f"{trainers} can no longer be called with training=True, which would change variables")
        return lifted

    def _signature_calls(self) -> Iterable[Node]:
        for signature in self._model.signatures.values():
            nodes = {pin.node for pin in signature.outputs.values()}
            if len(nodes) == 1 and (call := nodes.pop()) and isinstance(call.attrs.get("f"), FunctionRef):
                yield call

    def _stand_in(self, number: int) -> Value:
        """A value for an object that no signature uses."""
        graph, item = self._model.graph, self._message.nodes[number]
        name = graph.fresh_name(f"object_{number}")
        match self._kind(number):
            case "constant":
                return graph.node(item.constant.operation).output
            case "variable":
                dtype, shape = codec.decode_dtype(item.variable.dtype), codec.decode_shape(item.variable.shape)
                path = known(self._unseen[number], "its key").key.removesuffix(VALUE_SUFFIX)
                title = graph.fresh_name(graph.dialect.legal_name(path))
                attrs = {"dtype": dtype, "shape": shape, "shared_name": name}
                return graph.add(Node("VarHandleOp", title, (), attrs)).output
            case kind:
                dtype = dtypes.string if kind == "asset" else dtypes.resource
                return _add_placeholder(graph, name, dtype, ShapeAttr(()))

    def _call(self, name: str) -> Node:
        graph, body = self._model.graph, self._model.functions[name]
        bound = [self._values[number] for number in self._message.concrete_functions[name].bound_inputs]
        scope = graph.fresh_name(graph.dialect.legal_name(self._paths[name].strip("_") or "call"))
        head, inputs = body.envelope.shell.message, []
        for position, value in enumerate(body.inputs[: len(body.inputs) - len(bound)]):
            shape = _declared_shape(head, position)
            inputs.append(_add_placeholder(graph, f"{scope}/{value.name}", value.node.attrs["dtype"], shape))
        attrs: dict[str, Any] = {mark: True for mark in UNIT_MARKS if mark_of(body, mark)}
        attrs |= {"f": FunctionRef(name), "Tin": tuple(value.node.attrs["dtype"] for value in body.inputs)}
        results = attrs["Tout"] = tuple(self._results(name))
        return graph.add(Node("StatefulPartitionedCall", scope, inputs + bound, attrs, len(results)))

    def _forget_gradients(self) -> None:
        """A custom gradient may capture tensors of the function that it is for, which are about to go."""
        library_shell = self._model.graph.envelope.library
        gradients = library_shell.message.registered_gradients if library_shell else []
        for position in reversed(range(len(gradients))):
            if gradients[position].gradient_func in self._message.concrete_functions:
                del gradients[position]


def _declared_shape(function: Any, position: int) -> ShapeAttr:
    """The shape that a function's message gives for one of its arguments."""
    shapes = function.attr["_input_shapes"].list.shape if "_input_shapes" in function.attr else ()
    return codec.decode_shape(shapes[position]) if position < len(shapes) else ShapeAttr(None)


def _add_placeholder(graph: Graph, name: str, dtype: Any, shape: ShapeAttr) -> Value:
    node = graph.add(Node("Placeholder", graph.fresh_name(name), (), {"dtype": dtype, "shape": shape}))
    graph.inputs.append(node.output)
    return node.output


def _beside_signatures(model: Model) -> list[str]:
    """The entry points that are more than another name for a signature."""
    served = {pin.target for signature in model.signatures.values() for pin in signature.outputs.values()}
    lifted = model.envelope.lifted
    keys = {name: key for key, name in objects.signature_traces(lifted.message).items()}
    return [
        name
        for name, entry in lifted.entry_points.items()
        if (keys[name] not in model.signatures if name in keys else not served >= set(entry.results))
    ]


def _drop_entry_points(context: Context, names: Sequence[str]) -> None:
    entry_points = context.model.envelope.lifted.entry_points
    paths = [entry_points[name].path for name in names if not entry_points[name].path.startswith("signatures[")]
    remove_entry_points(context.model, names)
    if paths:
        lost = listed(list(dict.fromkeys(paths)))
        context.note(f"since the options choose or change the signatures, {lost} can only be called as those are")


def remove_entry_points(model: Model, names: Collection[str]) -> None:
    lifted, graph = model.envelope.lifted, model.graph
    entries = [lifted.entry_points.pop(name) for name in names]
    lifted.on_trial = [name for name in lifted.on_trial if name not in names]
    inputs = [value for entry in entries for value in entry.arguments]
    for pin in (pin for entry in entries for pin in entry.inputs + entry.outputs):
        graph.unpin(pin)
    if entries:
        _sweep(model, inputs)


def _sweep(model: Model, inputs: Sequence[Value]) -> None:
    remove_unneeded_nodes(model.graph)
    stand_ins = [pin.value for pin in model.envelope.lifted.bound if pin.target in model.graph.inputs]
    remove_unused_inputs(model.graph, list(dict.fromkeys([*inputs, *stand_ins])))
    drop_unused_functions(model)


@graph_pass(dialect="tf")
def merge_entry_points(context: Context) -> None:
    """Have the signatures and functions of a SavedModel that compute the same thing share their nodes."""
    model = context.model
    if (lifted := meta_graph_of(model).lifted) is not None:
        moves, others = _merge(context, Likeness(model).of_results), _beside_signatures(model)
        failed = [name for name in lifted.on_trial if name in others]
        _drop_entry_points(context, failed)
        if moves or failed:
            context.trace.fired["merge_entry_points"] += 1
        lifted.on_trial = []


def _merge(context: Context, form_of: Callable[[list[Value], list[Value]], Form | None]) -> dict[str, str]:
    """Move entry points onto an earlier one of the same form. Returns the names of the values, old and new."""
    model = context.model
    distinct: dict[Hashable, EntryPoint] = {}
    for entry in model.envelope.lifted.entry_points.values():
        distinct.setdefault(frozenset(entry.results), entry)
    firsts: dict[Hashable, dict[Hashable, Value]] = {}
    moves: dict[Value, Value] = {}
    for entry in distinct.values() if len(distinct) > 1 else ():
        inputs, results = entry.arguments, [value for value in entry.results if isinstance(value, Value)]
        if results and not set(inputs) & set(results) and (form := form_of(inputs, results)) is not None:
            first = firsts.setdefault(form.key, {label: value for value, label in form.labels.items()})
            moves |= {value: first[label] for value, label in form.labels.items() if first[label] is not value}
    for old, new in moves.items():
        for pin in old.pins:
            if pin.role in (ENTRY, SIGNATURE):
                _move(pin, new)
    if moves:
        _sweep(model, [value for value in model.graph.inputs if value in moves])
    return {old.name: new.name for old, new in moves.items()}


def _move(pin: Pin, new: Value) -> None:
    """The pin remembers the name that callers know, for when the model is written."""
    if pin.fixed:
        pin.name, pin.fixed = pin.value.name, False
    pin.graph.move_pin(pin, new)
