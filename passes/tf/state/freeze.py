"""Turning variables into constants, and removing the machinery that saves, restores and initializes them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from gir import dtypes
from gir.dialects.tf.format.envelope import meta_graph_of
from gir.dialects.tf.format.references import FILENAME, KEEPING_ROLES, SAVER
from gir.dialects.tf.ops import state
from gir.errors import GirError
from gir.ir.model import Model
from gir.ir.node import Node
from gir.ir.tensor import Tensor
from gir.ir.traversal import ancestors, descendants
from gir.passes.inline import drop_unused_functions
from gir.passes.interface.boundary import cut_at_inputs
from gir.passes.manager.context import Context
from gir.passes.manager.registry import graph_pass
from gir.passes.prune import remove_unneeded_nodes, remove_unused_inputs
from gir.passes.tf.state import saver
from gir.passes.tf.state.handles import HandleFlow, Handles, Substitution
from gir.passes.tf.state.initializers import Initializers
from gir.targets import Target
from gir.text import listed

_LISTED = 4
_SNAPSHOT_SUFFIXES = ("/read", "/Read/ReadVariableOp", "/Read/Identity")


@graph_pass()
def remove_saver(context: Context) -> None:
    """Remove the saver, an object graph that was not lifted, and the initializers of what the outputs do not use.

    Variables that stay get a new saver, with the same keys, when the model is written.
    """
    model = context.model
    if not _has_state(model):
        return
    envelope = meta_graph_of(model)
    if envelope.restored is not None:
        if any(node.op_type in state.STATE for node in model.graph.nodes):  # The outputs may need less by now.
            _keep_initializers(context)
            sweep(model)
    elif context.outputs_named or not (model.checkpoint is None or envelope.has_object_graph):
        # In the remaining case nothing says what the model is for, so all of it may be wanted.
        _detach(context)
        sweep(model)
    if envelope.lifted is None and None in envelope.stored_by_object.values():
        uses = Initializers(model).uses
        if any(uses(key) for key, entry in envelope.stored_by_object.items() if entry is None):
            raise GirError("only the object graph restores a table of the model; keep it whole, as a SavedModel")


def _keep_initializers(context: Context) -> Initializers:
    cut_at_inputs(context)
    initializers = Initializers(context.model)
    initializers.keep()
    return initializers


def _detach(context: Context) -> None:
    model, envelope = context.model, meta_graph_of(context.model)
    if envelope.has_object_graph:
        from gir.passes.tf.objects.lifting import drop_object_graph

        drop_object_graph(context, "its functions were not lifted")
    restoration = saver.Restoration(model)
    envelope.restored = restoration.entries | {key: e for key, e in envelope.stored_by_object.items() if e}
    saver.match_by_name(model, state.variables_of(model) + _captures(model))
    for pin in envelope.pins(*KEEPING_ROLES):
        pin.keeps = pin.fixed = False
    if not context.outputs_named:
        _unpin_machinery(model)
    if any(map(_keep_initializers(context).uses, [*restoration.others, *restoration.assignments])):
        if not envelope.pins(SAVER):
            saver.adopt(model, restoration.roots[0])
        for pin in envelope.pins(SAVER, FILENAME):
            pin.keeps = pin.fixed = True
        context.note("the saver and the whole checkpoint stay, because the model needs more from them than variables")
    else:
        envelope.saver_removed = True
        for pin in envelope.pins(SAVER, FILENAME):
            model.graph.unpin(pin)
        envelope.shell.message.ClearField("saver_def")
    if (saved_model := envelope.saved_model) is not None:
        saved_model.serving_only |= bool(restoration.entries)
        if saved_model.has_other_meta_graphs:
            context.note("the SavedModel's other metagraphs stay as they are, with the variables that they need")


def _has_state(model: Model) -> bool:
    if model.dialect.name != "tf":
        return False
    has_envelope = model.envelope is not None or model.checkpoint is not None
    return has_envelope or not {node.op_type for node in model.graph.nodes}.isdisjoint(state.STATE)


def _captures(model: Model) -> list[Node]:
    """The graph of a traced function takes the variables that it captures as inputs."""
    inputs = (value.node for value in model.graph.inputs if not value.node.inputs)
    return [node for node in inputs if node.attrs.get("dtype") is dtypes.resource]


def _unpin_machinery(model: Model) -> None:
    """Of the sinks that were taken for outputs, let go of those that only save, restore or initialize."""
    graph = model.graph
    machinery = machinery_of(model)
    targets = (pin.target for pin in graph.outputs + graph.control_outputs if pin.node not in machinery)
    graph.set_outputs([target for target in targets if target is not None])


def machinery_of(model: Model) -> set[Node]:
    initializers = Initializers(model)
    found = {*initializers.on_load, *initializers.on_request, *initializers.groups}
    found.update(pin.node for pin in model.envelope.pins(*KEEPING_ROLES))
    nodes = model.graph.nodes
    found.update(node for node in nodes if node.op_type in state.INITIALIZATION_TESTS or _is_snapshot(node))
    return found | descendants(node for node in nodes if node.op_type in saver.SAVES | saver.RESTORES)


def _is_snapshot(node: Node) -> bool:
    for suffix in _SNAPSHOT_SUFFIXES:
        if node.name.endswith(suffix) and (variable := node.graph.find_node(node.name.removesuffix(suffix))):
            return variable.op_type in state.VARIABLES
    return False


def sweep(model: Model) -> None:
    """Remove what nothing holds any more, with the inputs that only that read."""
    graph = model.graph
    inputs = [value for value in graph.inputs if value.node.used]
    remove_unneeded_nodes(graph)
    remove_unused_inputs(graph, inputs)
    drop_unused_functions(model)


@graph_pass()
def freeze(context: Context, *, only: Sequence[str] = (), exclude: Sequence[str] = ()) -> None:
    """Replace variables by constants that hold their values from the checkpoint.

    A variable stays, with its value, if anything that runs may write it. `only` and `exclude` name variables.
    """
    if _report_variables not in context.conclusions:
        context.conclusions.append(_report_variables)
    remove_saver(context)
    model = context.model
    if not _has_state(model) or model.checkpoint is None or model.envelope.restored is None:
        return
    variables = state.variables_of(model) + _captures(model)
    if not variables:
        return
    saver.match_by_name(model, variables)
    chosen = {*(only or (node.name for node in variables))} - {*exclude}
    initializers = Initializers(model)
    idle = initializers.idle()
    # What the loader assigns after restoring is the value that a variable has from then on.
    assignments = initializers.constant_assignments()
    webs = Handles(model, idle | {*assignments.values()}).webs(node for node in variables if node not in idle)
    values = {node: tensor for web in webs for node in web.variables if (tensor := saver.stored_value(model, node))}
    values |= {variable: tensor for variable, node in assignments.items() if (tensor := node.operands[1].tensor)}
    webs = [web for web in webs if web.obstacle is None and all(node.name in chosen for node in web.variables)]
    webs = [web for web in webs if _has_values(model, web, values) and not _is_ambiguous(web, assignments)]
    frozen = {node: values[node] for web in webs for node in web.variables}
    if frozen and (idle or assignments):
        _remove_writers(model, frozen, [assignments[node] for node in frozen if node in assignments])
        webs = [web for web in Handles(model).webs(node for node in frozen if node.alive) if web.obstacle is None]
    substitution = Substitution(model)
    try:
        for web in webs:
            substitution.freeze(web, frozen, context.trace)
    finally:
        substitution.finish()


def _is_ambiguous(web: HandleFlow, assignments: Mapping[Node, Node]) -> bool:
    """An assignment through one node of a variable would not give the others their value."""
    return len(web.variables) > 1 and any(node in assignments for node in web.variables)


def _has_values(model: Model, web: HandleFlow, values: dict[Node, Tensor]) -> bool:
    lacking = [node for node in web.variables if node not in values]
    if lacking and model.envelope.saver_removed:
        local = saver.variable_defs(model, ["local_variables"])
        for node in lacking:
            if node not in local and node.op_type in state.VARIABLES:
                raise saver.absent(model, node)
    if lacking:
        return False
    types = {values[node].dtype for node in web.variables}
    for read in web.reads:
        if len(types) == 1 and read.attrs.get("dtype", *types) not in types:
            given = values[web.variables[0]].type
            raise GirError(f"{read.name!r} reads a {read.attrs['dtype']} from {web.variables[0].name!r}, a {given}")
    return len(types) == 1


def _remove_writers(model: Model, frozen: Collection[Node], assignments: Collection[Node]) -> None:
    """Remove the initializers of the variables to be frozen. A saver that must stay gets twins of them to restore."""
    graph = model.graph
    Initializers(model, without=assignments).keep(unwanted={state.state_key(node) for node in frozen})
    sweep(model)
    if not model.envelope.pins(SAVER):
        return
    roots = (node for node in graph.nodes if any(pin.keeps and pin.role not in (SAVER, FILENAME) for pin in node.pins))
    wanted = ancestors(roots)
    for variable in (node for node in frozen if node.alive):
        name = graph.fresh_name(f"{variable.name}/saved")
        attrs = {**variable.attrs, "shared_name": name}
        twin = graph.add(Node(variable.op_type, name, (), attrs, device=variable.device))
        graph.redirect(variable.output, twin.output, [use for use in variable.output.uses if use[0] not in wanted])


def first_values(model: Model, variables: Collection[Node]) -> dict[Node, Tensor]:
    """What variables hold once the model is loaded, or else once it is initialized, as far as that is constant."""
    initializers = Initializers(model)

    def assigned(nodes: Collection[Node]) -> dict[Node, Tensor | None]:
        writes = (node.operands for node in nodes if node.op_type in state.ASSIGNMENTS)
        return {state.before_identities(target).node: value.tensor for target, value in writes}

    on_request, on_load = assigned(initializers.on_request), assigned(initializers.on_load)
    found = {node: on_load.get(node, saver.stored_value(model, node) or on_request.get(node)) for node in variables}
    return {node: tensor for node, tensor in found.items() if tensor is not None}


def _report_variables(context: Context) -> None:
    """Say which variables stay, and why."""
    model = context.model
    variables = state.variables_of(model) if model.dialect.name == "tf" else []
    if not variables or Target.of(model, context.options).dialect != "tf":  # A conversion keeps none.
        return
    if model.checkpoint is None:
        context.note(f"{listing(variables)} kept, since there is no checkpoint; give one with --checkpoint to freeze")
    elif model.envelope.restored is None:
        context.note(f"{listing(variables)} kept, since the model has no signature; export it with one to freeze")
    else:
        _report_reasons(context, variables)


def _report_reasons(context: Context, variables: list[Node]) -> None:
    model, initializers = context.model, Initializers(context.model)
    idle = initializers.idle()
    on_load = ancestors(initializers.on_load)
    # Some are only the loader's way to pass on a value, such as an asset's path.
    loaded = {x.node for node in on_load if node.op_type in state.ASSIGNMENTS for x in state.handle_inputs(node)}
    variables = [node for node in variables if node not in loaded or state.entry_of(model, node)]
    webs = Handles(model, idle).webs(node for node in variables if node not in idle)
    obstacles = {node: web.obstacle for web in webs for node in web.variables if web.obstacle is not None}
    if obstacles:
        first = next(iter(obstacles.values()))
        context.note(f"{listing([*obstacles])} kept as state that can change, as by the {first.op_type} {first.name!r}")
    if others := [node for node in variables if node not in obstacles and initializers.uses(state.state_key(node))]:
        context.note(f"{listing(others)} kept, not frozen")
    lacking = [node for node in variables if not saver.stored_value(model, node)]
    if lacking and model.envelope.saver_removed:
        context.note(f"{listing(lacking)} not in the checkpoint, so must be initialized as before")


def require_frozen(model: Model) -> None:
    """Refuse a model whose variables could not even be looked at."""
    variables = state.variables_of(model) if model.dialect.name == "tf" else []
    if variables and model.checkpoint is None:
        raise no_checkpoint(variables)
    if variables and model.envelope.restored is None:
        raise GirError("the SavedModel has no signature, so nothing says what to freeze; export it with one")


def no_checkpoint(variables: Sequence[Node]) -> GirError:
    return GirError(f"{listing(variables)} without a value; give a checkpoint with --checkpoint")


def listing(variables: Sequence[Node]) -> str:
    names = listed([node.name for node in variables], _LISTED)
    return f"the variable {names} is" if len(variables) == 1 else f"the variables {names} are"
