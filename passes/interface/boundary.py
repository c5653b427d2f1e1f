"""Settling which tensors a model takes and gives."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from gir import dtypes
from gir.errors import Decline, GirError, did_you_mean, require
from gir.io import formats
from gir.ir import inference
from gir.ir.graph import Graph
from gir.ir.model import SERVING_KEY, Model, Signature
from gir.ir.node import Node, Pin, Value
from gir.ir.traversal import ancestors, needed_for
from gir.ir.types import Kind, Shape, Type, given_size, unknown_shape
from gir.ops.sources import Constant, Identity, Input, has_default
from gir.passes.interface.cuts import types_at
from gir.passes.interface.ports import INPUT_ROLE
from gir.passes.interface.switches import turns_training_on
from gir.passes.manager.context import Context
from gir.rewrite.edit import Edit
from gir.targets import Target
from gir.text import listed


def settle_outputs(
    context: Context, lifts_functions: bool = False, simplify: Callable[[Context, Collection[str]], None] | None = None
) -> None:
    """Pin what must survive: the named outputs, else those that the model declares, else every sink.

    Afterwards the options name tensors, where they may have named a signature's keys. `simplify` is for `reveal`.
    """
    model, graph = context.model, context.model.graph
    asked = context.options
    if asked.signatures or asked.inputs or asked.outputs or asked.input_shapes:
        _choose_signatures(model, asked.signatures)
        _translate_keys(context)
    if model.envelope and model.envelope.has_objects:
        from gir.passes.tf.objects.lifting import heed_options

        heed_options(context, lifts_functions)
    if asked.set:
        from gir.passes.interface.constants import set_inputs

        set_inputs(context)
    if asked.inputs or asked.outputs:
        from gir.passes.interface.lookup import reveal, with_all_results

        reveal(context, simplify)
        context.options = with_all_results(model, context.options) if _converts(context) else context.options
    options = context.options
    inputs = [graph.value(name) for name in options.inputs]
    if options.outputs:
        graph.set_outputs(dict.fromkeys(graph.find_value(name) or _effect(graph, name) for name in options.outputs))
        model.dialect.declare_outputs(graph, partial(types_at, model))
    elif not (graph.outputs or graph.control_outputs or model.signatures):
        _guess_outputs(context)
    by_key = any(signature.outputs.keys() == set(asked.outputs) for signature in model.signatures.values())
    named_by_key = [v for s in model.signatures.values() for key, v in s.output_values.items() if key in asked.outputs]
    if options.inputs or options.outputs:
        _fit_signatures(context, inputs)
        _pin_inputs(graph, inputs)
    if _converts(context) or formats.named(options.target_format or model.format).has_signatures:
        for pin in (pin for value in named_by_key if value.node.outputs[1:] for pin in value.pins):
            pin.fixed = False  # As below, for keys that are named beside tensors.
    if (asked.outputs and by_key) or signatures_give_the_names(model, options.target_format):
        keyed = [pin for signature in model.signatures.values() for pin in signature.outputs.values()]
        for pin in keyed + graph.outputs * by_key:
            pin.fixed = False  # Keeping a name such as `call:3` would keep all the results of that call.
        if not (asked.inputs or asked.outputs or asked.input_shapes or asked.sizes):
            share_inputs(model)


def _converts(context: Context) -> bool:
    model = context.model
    return formats.named(context.options.target_format or model.format).dialect != model.dialect.name


def _effect(graph: Graph, name: str) -> Node:
    return graph.find_node(name.removeprefix("^")) or graph.value(name).node


def signatures_give_the_names(model: Model, target_format: str | None) -> bool:
    if not target_format or (target := formats.named(target_format)).has_signatures:
        return False
    return target.dialect != model.dialect.name or bool(formats.named(model.format).main_file)


def _guess_outputs(context: Context) -> None:
    graph, envelope = context.model.graph, context.model.envelope
    collected = envelope.collected() if envelope else {}
    targets: Sequence[Value | Node] = collected.get("train_op", ())
    if not targets:
        context.outputs_named = False
        targets = graph.sinks()
        # A caller may look any of these up, to fetch it or to feed it.
        pins = [graph.pin(target, "collection") for members in collected.values() for target in members]
        values = (pin.target for pin in pins if isinstance(pin.target, Value))
        _feed(graph, (value for value in values if value.node.op_type in graph.dialect.idle_op_types))
    graph.set_outputs(results_of(targets))


def results_of(targets: Iterable[Value | Node]) -> list[Value | Node]:
    """The targets, with each node that has results replaced by them."""
    found: list[Value | Node] = []
    for target in targets:
        found += target.outputs if isinstance(target, Node) and target.outputs else [target]
    return list(dict.fromkeys(found))


def _feed(graph: Graph, values: Iterable[Value]) -> None:
    """Note that the caller may supply these, so that nothing is assumed from their producers."""
    new = [value for value in values if not value.fed and value.node.op_type not in graph.dialect.input_op_types]
    for value in new:
        value.fed = True
    if new:
        graph.forget_types()


def _pin_inputs(graph: Graph, inputs: Sequence[Value]) -> None:
    """Named inputs are never constants, and keep their names, even if no pass cuts the graph there."""
    for pin in [pin for value in graph.inputs for pin in value.pins if pin.role == INPUT_ROLE]:
        graph.unpin(pin)
    _feed(graph, inputs)
    for value in inputs:
        graph.pin(value, INPUT_ROLE)


# Signatures


def _choose_signatures(model: Model, keys: Sequence[str]) -> None:
    for key in keys:
        if key not in model.signatures:
            offered = f"; it has {', '.join(model.signatures)}" if model.signatures else "; it has none"
            raise GirError(f"the model has no signature {key!r}{did_you_mean(key, model.signatures) or offered}")
    if keys:
        for key in [key for key in model.signatures if key not in keys]:
            drop_signature(model, key)
        if model.envelope:
            model.envelope.drop_unread_signatures()


def drop_signature(model: Model, key: str) -> None:
    inputs, outputs = model.signatures.pop(key)
    fed = [pin.value for pin in inputs.values() if pin.value.fed]
    for pin in [*inputs.values(), *outputs.values()]:
        model.graph.unpin(pin)
    others = model.signatures.values() if any(value.pins for value in fed) else ()
    still_fed = {pin.target for signature in others for pin in signature.inputs.values()}
    for value in fed:
        if value not in still_fed and all(pin.role in ("signature", "collection") for pin in value.pins):
            value.fed, value.node.inferred = False, False


def share_inputs(model: Model) -> None:
    """Give signatures one input for each key that they have in common, so that equal ones merge.

    That loses the names of the others, so it is for formats in which keys become names.
    """
    graph = model.graph
    keys: dict[Value, set[str]] = {}
    for name in sorted(model.signatures, key=SERVING_KEY.__ne__):
        for key, pin in model.signatures[name].inputs.items():
            keys.setdefault(pin.value, set()).add(key)
    shared: dict[Hashable, Value] = {}
    for value, (key, *others) in keys.items():
        node = value.node
        if isinstance(node.op, Input) and not (others or node.inputs or node.followers or node.controls):
            fixed = value.shape and tuple(size if isinstance(size, int) else -1 for size in value.shape)
            first = shared.setdefault((key, value.dtype, fixed), value)
            if first is not value and all(pin.role == "signature" for pin in node.pins):
                graph.redirect(value, first, list(value.uses))
                for pin in node.pins:
                    graph.move_pin(pin, first)
                graph.remove(node)


def _translate_keys(context: Context) -> None:
    model, options = context.model, context.options
    # The default signature comes last, so that its keys prevail.
    signatures = [model.signatures[key] for key in sorted(model.signatures, key=SERVING_KEY.__eq__)]
    inputs, outputs = (
        {key: pin.target.name for signature in signatures for key, pin in signature[side].items() if pin.target}
        for side in (0, 1)
    )
    context.options = options._replace(
        inputs=[inputs.get(name, name) for name in options.inputs],
        outputs=[outputs.get(name, name) for name in options.outputs],
        input_shapes={inputs.get(name, name): shape for name, shape in options.input_shapes.items()},
    )
    for signature in signatures:
        if options.outputs and signature.outputs.keys() >= set(options.outputs):
            for key in signature.outputs.keys() - set(options.outputs):
                model.graph.unpin(signature.outputs.pop(key))


def _fit_signatures(context: Context, inputs: Collection[Value]) -> None:
    """Give signatures a key for each new input and output. One that loses an output and gains none is dropped."""
    model, graph = context.model, context.model.graph
    if not model.signatures:
        return
    cuts = [value for value in inputs if value.node.op_type not in graph.dialect.input_op_types]
    kept = _reach(graph.outputs + graph.control_outputs, set(cuts)) if context.options.outputs else None
    losses = {
        key: [name for name, pin in outputs.items() if kept is not None and pin.node not in kept]
        for key, (_, outputs) in model.signatures.items()
    }
    host = None if kept is None else _add_outputs(context, [key for key, lost in losses.items() if not lost], inputs)
    for key, lost in losses.items():
        signature = model.signatures[key]
        if lost and signature is not host:
            context.note(f"the signature {key!r} was dropped, because its output {lost[0]!r} is not kept")
            drop_signature(model, key)
            continue
        own = set(signature.input_values.values())
        reached = _reach(signature.outputs.values(), {*own, *cuts})
        given = set(signature.output_values.values())
        read = {value for value in (*own, *inputs) if value in given or not reached.isdisjoint(value.consumers)}
        new = [value for value in (inputs if signature is host else cuts) if value in read and value not in own]
        for name, value in signature.input_values.items() if new or signature is host else ():
            if value not in read and value not in inputs:
                graph.unpin(signature.inputs.pop(name))
        _add_keys(context, signature.inputs, new)


def _add_outputs(context: Context, whole: Iterable[str], inputs: Collection[Value]) -> Signature | None:
    """The first signature whose inputs suffice for the outputs that no whole one has, now with just the named ones."""
    model, graph = context.model, context.model.graph
    named = [pin.value for pin in graph.outputs]
    served = {value for key in whole for value in model.signatures[key].output_values.values()}
    for key in sorted(model.signatures, key=SERVING_KEY.__ne__) if not served.issuperset(named) else ():
        signature = model.signatures[key]
        needed = needed_for(named, {*signature.input_values.values(), *inputs})
        if not any(value.node in needed and not (value.fed or value.node.inputs) for value in graph.inputs):
            for name in [name for name, pin in signature.outputs.items() if pin.target not in named]:
                graph.unpin(signature.outputs.pop(name))
            own = signature.output_values.values()
            _add_keys(context, signature.outputs, [value for value in named if value not in own])
            return signature
    return None


def _add_keys(context: Context, side: dict[str, Pin], values: Iterable[Value]) -> None:
    """Each is named as it would be without a signature."""
    graph = context.model.graph
    for value in values:
        key = graph.dialect.tensor_name(value) if _converts(context) else value.name
        side[graph.dialect.tensor_name(value) if key in side else key] = graph.pin(value, "signature")


def _reach(pins: Iterable[Pin], fed: Collection[Value]) -> set[Node]:
    return needed_for((pin.target for pin in pins if pin.target is not None), fed)


# Cutting


def cut_at_inputs(context: Context, declared: Mapping[Value, Type] | None = None) -> None:
    """Make real inputs of the tensors named in `inputs`, with these types or else the inferred ones."""
    graph, options = context.model.graph, context.options
    named = [graph.value(name) for name in options.inputs]
    fed = [value for value in named + _always_fed(context.model, named) if value.fed]
    cuts = {value: None for value in fed if not isinstance(behind_port(value).op, Input)}
    needed = _reach((pin for node in graph.nodes for pin in node.pins if pin.keeps), cuts) if cuts else set()
    declared = {**_types_at(context.model, cuts), **(declared or {})}
    for name, dtype in options.input_types.items():
        cut = graph.find_value(name)
        if cut and cut in cuts and (kind := declared.get(cut, cut.type)).dtype is dtypes.unknown:
            declared[cut] = kind._replace(dtype=dtype)
    for node in dict.fromkeys(value.node for value in cuts):
        others = (value for value in node.outputs if value not in cuts)
        if not graph.dialect.names_values and any(_is_read(value, needed) for value in others):
            continue  # The node must stay for its other results; the runtime accepts a feed for these all the same.
        try:
            _cut(node, [value for value in node.outputs if value in cuts], declared)
        except Decline as reason:
            raise GirError(f"cannot make an input of {node.title!r}: {reason}") from None
    if named and graph.dialect.names_values:
        first = list(dict.fromkeys(map(graph.value, options.inputs)))
        graph.inputs = list(dict.fromkeys(first + graph.inputs))
    for name, shape in options.input_shapes.items():
        _set_shape(graph, graph.value(name), shape)


def _types_at(model: Model, cuts: Collection[Value]) -> dict[Value, Type]:
    """What is known of these inputs beyond what is inferred. A signature counts only where no rank is known."""
    types, envelope = types_at(model, cuts), model.envelope
    for key, signature in model.signatures.items():
        for name, pin in signature.inputs.items():
            kind = types.get(pin.value, pin.value.type)
            if envelope is not None and pin.value in cuts and kind.shape is None:
                types[pin.value] = Type(kind.dtype, envelope.input_shape(key, name))
    return types


def _is_read(value: Value, needed: Collection[Node]) -> bool:
    return any(pin.keeps for pin in value.pins) or any(reader in needed for reader, _ in value.uses)


def behind_port(value: Value) -> Value:
    """The input itself, where a cut has put a node with several ports in front of it."""
    is_port = value.fed and value.node.op_type == value.node.graph.dialect.ports_op_type
    return (value.node.inputs[value.index] if is_port else None) or value


def _always_fed(model: Model, named: Collection[Value]) -> list[Value]:
    """The inputs of signatures that lie within the graph, and that no caller lets it compute."""
    inner = [pin.value for s in model.signatures.values() for pin in s.inputs.values() if pin.value.node.inputs]
    if not inner:
        return []
    computed = _reach(model.graph.outputs + model.graph.control_outputs, {*named, *inner})
    for signature in model.signatures.values():
        computed |= _reach(signature.outputs.values(), set(signature.input_values.values()))
    return [value for value in inner if value.node not in computed]


def _cut(node: Node, fed: list[Value], declared: Mapping[Value, Type]) -> None:
    graph = node.graph
    by_port = not graph.dialect.names_values and len(node.outputs) > 1 and fed != [node.output]
    if by_port and node.op.branches:
        return
    behind = ancestors([node]) if graph.dialect.runs_unused_nodes else ()
    with Edit(graph, node, "cut") as edit:
        edit.changes_types = edit.drops_order = True
        types = [_as_input(declared.get(value, value.type)) for value in node.outputs]
        for value in fed:
            kind = types[value.index]
            is_typed = kind.dtype is not dtypes.unknown or kind.element
            require(is_typed, f"nothing says which type {value.name!r} has; declare it with --input-type")
        inputs = [edit.input(kind) if value in fed else None for value, kind in zip(node.outputs, types, strict=True)]
        if by_port:
            # Only a node with as many ports can bear a name such as `node:1`.
            ports = [port or inputs[fed[0].index] for port in inputs[: fed[-1].index + 1]]
            inputs = list(edit.native_node(graph.dialect.ports_op_type, ports, {}).outputs)
        for value, new in zip(node.outputs, inputs, strict=False):
            if value in fed and new is not None:
                new.fed = by_port
                inference.assume(new, types[value.index])
                edit.replace(value, new)
    for source in reversed(graph.sorted()) if behind else ():
        if source in behind and not (source.used or isinstance(source.op, Input)):
            graph.remove(source)  # Even if it may have an effect.


def _as_input(kind: Type) -> Type:
    """An input may be a container, but not a variable."""
    return kind if kind.kind in (Kind.SEQUENCE, Kind.OPTIONAL, Kind.MAP) else Type(kind.dtype, kind.shape)


def _set_shape(graph: Graph, value: Value, shape: Sequence[int | str]) -> None:
    value = behind_port(value)
    if not isinstance(value.op, Input):
        raise GirError(f"{value.name!r} is not an input; name it in --inputs to cut the graph there")
    if value.shape is not None and len(value.shape) != len(shape):
        raise GirError(f"the input {value.name!r} is a {value.type}, which cannot take {len(shape)} sizes")
    declared = value.shape or unknown_shape(len(shape))
    # A size that is free and stays so keeps its label.
    keeps = [size == -1 and not isinstance(old, int) for size, old in zip(shape, declared, strict=True)]
    declare_shape(value, tuple(declared[axis] if keeps[axis] else given_size(size) for axis, size in enumerate(shape)))
    graph.model.forget_types()


def declare_shape(value: Value, shape: Shape) -> None:
    """Change what an input is declared with. The model's types are then to be forgotten."""
    graph = value.node.graph
    graph.set_attrs(value.node, graph.dialect.make_input(graph, value.type.with_shape(shape)).attrs)


def freeze_defaults(context: Context) -> None:
    """Turn inputs that have a default into that default, where the user has said that they will not be fed."""
    model, graph, options = context.model, context.model.graph, context.options
    is_asked = options.inputs or model.signatures or options.freeze_defaults
    if not is_asked and Target.of(model, options).kernels.takes_defaults:
        return
    if not is_asked:
        _refuse_unless_weights([value for value in graph.inputs if value.node.operands and value.used])
    frozen = []
    fed = {graph.value(name) for name in options.inputs}
    for inputs, _ in model.signatures.values() if options.freeze_defaults else ():
        for key, pin in list(inputs.items()):
            if pin.value not in fed and has_default(pin.value):
                graph.unpin(inputs.pop(key))
    fed.update(*(signature.input_values.values() for signature in model.signatures.values()))
    for value in [value for value in graph.inputs if value not in fed and value.node.operands]:
        default = value.node.operands[0]
        if (isinstance(default.op, Constant) and default.tensor is None) or not value.node.alive:
            continue
        if value.used and not options.freeze_defaults and turns_training_on(value, default):
            context.note(
                f"{value.name!r} stays an input, since its default may turn training on; "
                "feed it, or use --freeze-defaults to keep that default"
            )
            continue
        with suppress(Decline), Edit(graph, value.node, "freeze_default") as edit:
            edit.replace(value, default if default.node.graph is None else edit(Identity, default))
            frozen.append(value.name)
    if frozen and not is_asked:
        context.note(
            f"the result cannot have defaults, so those of {listed(frozen)} are constants; --inputs keeps an input"
        )


def _refuse_unless_weights(optional: Sequence[Value]) -> None:
    """Some exporters list every weight as an input. Other inputs with a default are meant to be fed at times."""
    if optional and not any(node.op.is_layer and x in node.operands[1:] for x in optional for node in x.consumers):
        raise GirError(
            f"the result cannot have a default for {listed([value.name for value in optional])}; "
            "--freeze-defaults makes that a constant, and --inputs names all the inputs that callers will feed"
        )
