"""Giving a model what a TensorFlow format needs and the model lacks, just before it is written."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from gir import dtypes
from gir.attributes import ShapeAttr
from gir.dialects.tf import references, state
from gir.dialects.tf.checkpoint import Checkpoint, Entry
from gir.dialects.tf.envelope import MAIN_OP, meta_graph_of, saved_model_of
from gir.dialects.tf.references import ASSET, ON_LOAD, SIGNATURE
from gir.edit import Edit
from gir.errors import GirError
from gir.formats import Format
from gir.graph import Graph
from gir.model import SERVING_KEY, Model, Signature
from gir.node import Node, Value
from gir.options import Options
from gir.passes import pipeline
from gir.passes.registry import Context
from gir.passes.tf import freeze, saver
from gir.passes.tf.initializers import Initializers
from gir.tensor import Tensor
from gir.types import Kind

MAX_CONSTANT_BYTES = 2**31 - (64 << 20)  # One message holds 2 GiB, and the nodes need some of that.
_MIN_MOVED_BYTES = 64 << 10


def check_may_replace(model: Model, path: Path) -> None:
    """Refuse to write a SavedModel over the one that it was made from, if it cannot do all that that one can."""
    source = saved_model_of(model)
    if source and source.serving_only and model.path and path.is_dir():
        real = Path(os.path.realpath(path))
        if Path(os.path.realpath(model.path.parent)).is_relative_to(real):
            raise GirError(
                f"the result is only for serving, and would replace {path}, which can also be trained; "
                "choose another output, or use --force"
            )


def package(model: Model, format: Format) -> tuple[Model, list[str]]:
    """The model itself if the format holds it as it is, else a copy that it does; and what the user should know."""
    envelope, saved_model = model.envelope, saved_model_of(model)
    variables = state.variables_of(model)
    needs_saver = bool(variables and envelope and envelope.saver_removed)
    has_values = bool(variables) and model.checkpoint is not None
    if format.message == "GraphDef":
        steps = [_for_graph_def] if saved_model or needs_saver or has_values else []
    else:
        is_new = format.message == "SavedModel" and not saved_model
        has_saver = envelope and envelope.shell.message.HasField("saver_def")
        steps = [_make_servable] * (is_new or (format.message == "SavedModel" and _lost_signatures(model)))
        steps += [_move_constants] * (format.message == "SavedModel" and _is_too_large(model))
        if steps or needs_saver or (has_values and not (has_saver and _is_bundle(model))):
            steps.append(_provide_saver)
        elif saved_model and format.message != "SavedModel" and envelope.pins(ASSET):
            return model, [_assets_note(model)]
    if not steps:
        return model, []
    context = Context(model.copy(), Options(target_format=format.name))
    for step in steps:
        step(context)
    return context.model, context.notes


def _is_bundle(model: Model) -> bool:
    """Whether the checkpoint can be copied as it is, for the saver that goes with it."""
    own = (saved_model := saved_model_of(model)) is not None and model.checkpoint is saved_model.checkpoint
    return isinstance(model.checkpoint, Checkpoint) and (own or bool(model.checkpoint.bundle_files()))


def _run(context: Context, steps: Sequence[pipeline.Step]) -> None:
    context.model.check()
    pipeline.run(context, steps)


# GraphDef


def _for_graph_def(context: Context) -> None:
    model = context.model
    if meta_graph_of(model).restored is None and (model.checkpoint is not None or model.signatures):
        _run(context, pipeline.FREEZE)
        if context.trace.fired["freeze"]:
            context.note("a GraphDef has no checkpoint, so the variables were frozen")
    if model.checkpoint is not None and state.variables_of(model) and not model.envelope.saver_removed:
        raise GirError(
            f"{freeze.listing(state.variables_of(model))} restored in a way that a GraphDef cannot hold; "
            "save the model as a SavedModel or a metagraph"
        )
    if model.envelope.saver_removed:
        if model.checkpoint is None:
            saver.add_saver(model)
        else:
            _initialize_from_constants(context)
    if saved_model_of(model):
        _locate_assets(context)
        if not any(pin.fixed for pin in model.graph.outputs):  # Otherwise the user has said what to call things.
            _name_by_keys(context)
        for pin in model.envelope.pins(ON_LOAD):
            assert pin.node is not None
            _claim(model.graph, pin.node, "init_all_tables")
            context.note(f"run the node {pin.node.name!r} before any other but `init`: the loader used to")


def _initialize_from_constants(context: Context) -> None:
    model = context.model
    stored = {node: value for node in state.variables_of(model) if (value := saver.stored_value(model, node))}
    if not stored:
        return
    initializers = Initializers(model)
    replaced = {state.state_key(node) for node in stored}
    initializers.keep(replaced)
    freeze.sweep(model)
    with Edit(model.graph, rule="initialize") as b:
        members = [node for node in initializers.needed(replaced) if node not in initializers.running]
        for variable, tensor in stored.items():
            if variable.alive:
                members.append(saver.assign(b, variable.output, b.constant(tensor)))
                b.keep(members[-1], f"{variable.name}/Assign")
        b.keep(init := saver.group(b, members))
    _claim(model.graph, init, "init")
    context.note(f"{freeze.listing(list(stored))} set by the node {init.name!r}; run it once, before any other")


def _asset_folder(model: Model) -> Path:
    return (model.path.parent.absolute() if model.path else Path()) / "assets"


def _assets_note(model: Model) -> str:
    return f"the model's assets stay in {_asset_folder(model)}; feed their new paths if they move"


def _locate_assets(context: Context) -> None:
    """A loader feeds each asset's path. With no loader, it must be the default."""
    model, graph = context.model, context.model.graph
    for node, filename in references.assets(model).items():
        if node.used and node.op_type in ("Const", "Placeholder"):
            path = Tensor.of(os.fsencode(_asset_folder(model) / filename))
            if node.op_type == "Const":
                graph.set_attrs(node, {"value": path})
            else:
                default = graph.dialect.make_constant(path)
                default.name = graph.fresh_name(f"{node.name}/default")
                graph.set_op_type(node, "PlaceholderWithDefault")
                graph.set_attrs(node, {"shape": ShapeAttr(())})
                graph.set_inputs(node, [graph.add(default).output])
            context.note(_assets_note(model))


def _name_by_keys(context: Context) -> None:
    """The default signature's keys become names. Another signature's key is put under that signature's name."""
    model, graph = context.model, context.model.graph
    named: dict[Node, None] = {}
    taken: dict[str, Value | Node] = {}
    keys = sorted(model.signatures, key=lambda key: (key != SERVING_KEY, key))
    for is_output in (False, True):
        for signature in keys:
            for key, pin in model.signatures[signature][is_output].items():
                target, node = pin.target, pin.node
                assert target is not None and node is not None
                name = graph.dialect.legal_name(key if signature == keys[0] else f"{signature}/{key}")
                while name in taken:
                    name += "_"
                can_rename = node not in named and (not isinstance(target, Value) or len(node.outputs) == 1)
                if is_output and isinstance(target, Value) and not (can_rename and _is_nameless(node)):
                    with Edit(graph, node, "name_by_key") as b:
                        b.keep(node := b.native("Identity", target).node)
                    can_rename = True
                if can_rename:
                    _claim(graph, node, name)
                    named[node], taken[name] = None, target
                if node.name != key or not can_rename:
                    spelled = node.name if can_rename else target.name
                    context.note(f"the {'output' if is_output else 'input'} {key!r} of {signature!r} is {spelled!r}")


def _is_nameless(node: Node) -> bool:
    """Whether nothing but a signature knows it by its name."""
    if node.op_type in node.graph.dialect.input_op_types or node.op_type in state.STATE:
        return False
    return not any(pin.fixed and pin.role not in (SIGNATURE, "output") for pin in node.pins)


def _claim(graph: Graph, node: Node, name: str) -> None:
    holder = graph.find_node(name)
    if holder is not None and holder is not node:
        graph.rename(holder, graph.fresh_name(name))
    graph.rename(node, name)


# MetaGraphDef and SavedModel


def _lost_signatures(model: Model) -> bool:
    return not model.signatures and bool(model.envelope.signature_keys)


def _make_servable(context: Context) -> None:
    """A signature, and an op for the loader to set up tables with."""
    model, graph, envelope = context.model, context.model.graph, meta_graph_of(context.model)
    variables = state.variables_of(model)
    if variables and model.checkpoint is None and not saved_model_of(model):
        entries = saver.Restoration(model).entries if envelope.restored is None else envelope.restored
        collected = saver.variable_defs(model, ["variables"])
        if lacking := [node for node in variables if state.state_key(node) in entries or node in collected]:
            raise GirError(f"{freeze.listing(lacking)} without a value; give a checkpoint with --checkpoint")
    if not saved_model_of(model) and (assets := sorted(set(references.assets(model).values()))):
        context.note(
            f"a metagraph comes without its assets; copy {', '.join(map(repr, assets))} to the folder `assets`"
        )
    if not model.signatures:
        outputs = [pin.value for pin in graph.outputs] or _likely_outputs(model)
        needed = graph.ancestors(value.node for value in outputs)
        inputs = [value for node in graph.nodes for value in node.outputs if _is_fed(value, node in needed)]
        if outputs:
            model.signatures[SERVING_KEY] = Signature(
                {value.name: references.pin_input(graph, value) for value in inputs},
                {value.name: graph.pin(value, SIGNATURE) for value in outputs},
            )
    if not envelope.pins(ON_LOAD) and any(node.op_type in state.STATE for node in graph.nodes):
        restored = set(saver.Restoration(model).entries if envelope.restored is None else envelope.restored)
        restored |= {state.state_key(node) for node in variables if node.name in (model.checkpoint or ())}
        if members := Initializers(model).needed(unwanted=restored):
            with Edit(graph, rule="initialize") as b:
                b.keep(main := saver.group(b, members), "init_on_load")
            envelope.shell.message.collection_def[MAIN_OP].node_list.value.append(
                references.refer(model, ON_LOAD, main)
            )


def _likely_outputs(model: Model) -> list[Value]:
    machinery = freeze.machinery_of(model)
    sinks = [node for node in model.graph.sinks() if node not in machinery and node.inputs]
    return [value for node in sinks for value in node.outputs if value.type.kind is Kind.TENSOR]


def _is_fed(value: Value, is_needed: bool) -> bool:
    if any(pin.role == "input" for pin in value.pins):
        return True
    required = value.node.op_type in ("Placeholder", "PlaceholderV2") and not value.fed
    return is_needed and required and not (value.uses and all(reader.output.fed for reader in _producing(value)))


def _producing(value: Value) -> Iterable[Node]:
    return (reader for reader in value.consumers if reader.outputs)


def _constants(model: Model) -> dict[Node, Tensor]:
    values = (
        (node, node.attrs.get("value")) for graph in model.graphs() for node in graph.nodes if node.op_type == "Const"
    )
    return {node: value for node, value in values if isinstance(value, Tensor)}


def _is_too_large(model: Model) -> bool:
    return sum(tensor.stored_bytes for tensor in _constants(model).values()) > MAX_CONSTANT_BYTES


def _move_constants(context: Context) -> None:
    """Keep large constants in variables, which have files of their own."""
    model, graph = context.model, context.model.graph
    _detach_saver(context)
    envelope = meta_graph_of(model)
    if not envelope.saver_removed or envelope.restored is None:
        return
    source = model.checkpoint or {}
    is_shared = envelope.saved_model is not None and envelope.saved_model.has_other_meta_graphs
    kept = (
        source
        if is_shared
        else [entry.key for node in state.variables_of(model) if (entry := state.entry_of(model, node))]
    )
    values = {key: source[key] for key in kept}
    for node, tensor in _constants(model).items():
        if node.graph is graph and tensor.stored_bytes >= _MIN_MOVED_BYTES and tensor.dtype is not dtypes.string:
            name = graph.fresh_name(f"{node.name}/variable")
            while name in values or ("", name) in envelope.restored:
                name = graph.fresh_name(f"{name}_")
            attrs = {"dtype": tensor.dtype, "shape": ShapeAttr(tensor.shape), "shared_name": name}
            variable = Node("VarHandleOp", name, (), attrs, device=node.device)
            source_of_handle = graph.add(variable)
            if node.frame_depth:  # The saver cannot reach into a loop, so that gets a handle of its own.
                source_of_handle = Node("VarHandleOp", graph.fresh_name(name), (), attrs, device=node.device)
                source_of_handle.controls = node.controls
                graph.add(source_of_handle)
            graph.set_op_type(node, "ReadVariableOp")
            graph.set_attrs(node, {"value": None})
            graph.set_inputs(node, [source_of_handle.output])
            values[name], envelope.restored[state.state_key(variable)] = tensor, Entry(name)
    model.checkpoint = values
    context.note("the constants exceed the 2 GiB that one message holds, so the large ones were saved as variables")


def _detach_saver(context: Context) -> None:
    model, envelope = context.model, meta_graph_of(context.model)
    if envelope.restored is None:
        if state.variables_of(model):
            _run(context, [pipeline.Step("remove_saver")])
        else:
            envelope.restored, envelope.saver_removed = {}, not envelope.shell.message.HasField("saver_def")


def _provide_saver(context: Context) -> None:
    model, envelope = context.model, meta_graph_of(context.model)
    if model.checkpoint is not None and not (envelope.shell.message.HasField("saver_def") and _is_bundle(model)):
        _detach_saver(context)
    if envelope.saver_removed:
        saver.add_saver(model)
