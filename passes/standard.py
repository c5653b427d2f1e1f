"""The pipelines of `optimize` and `freeze`, and the passes that repeat others."""

from __future__ import annotations

from collections.abc import Sequence

from gir import sizes
from gir.errors import GirError
from gir.ir.graph import Graph
from gir.ir.node import Node
from gir.ops.linalg import Einsum, Product
from gir.ops.shapes import Reshape, Transpose
from gir.options import FOR_LAYOUT
from gir.passes.inline import drop_unused_functions
from gir.passes.manager import registry
from gir.passes.manager.context import Context
from gir.passes.manager.pipeline import Pipeline, Step
from gir.passes.manager.registry import RuleSet, graph_pass
from gir.passes.manager.triggers import run_default_rules
from gir.passes.prune import remove_unneeded
from gir.targets import Target

_MAX_SETTLING = 4


def _may_freeze(context: Context) -> bool:
    return context.model.dialect.has_checkpoints and context.runs("freeze")


def _has_frozen(context: Context) -> bool:
    return _may_freeze(context) and context.model.checkpoint is not None


def _has_object_graph(context: Context) -> bool:
    return _may_freeze(context) and context.model.envelope is not None and context.model.envelope.has_object_graph


def _has_lifted(context: Context) -> bool:
    return _may_freeze(context) and context.model.envelope is not None and context.model.envelope.lifted is not None


def _may_change_layout(context: Context) -> bool:
    return any(getattr(context.options, name) for name in FOR_LAYOUT) or any(map(_may_move_axes, context.model.nodes()))


def _may_move_axes(node: Node) -> bool:
    if not isinstance(op := node.op, (Transpose, Reshape)):
        return False
    return isinstance(op, Transpose) or len(node.operands[0].shape or ()) == len(node.output.shape or ())


def _may_be_unsettled(context: Context) -> bool:
    """Whether a rewrite may have opened the way for another, further off than the worklist looks."""
    model, options, trace = context.model, context.options, context.trace
    # A conversion's result knows more of its types than inference could find again.
    is_converted = model.stored is None or not _stays_in_dialect(context)
    if is_converted or options.inputs_as or options.outputs_as or not trace.fired.total():
        return False
    return bool(trace.changed_flow or trace.fired["layout"]) or not _has_plain_sizes(model.graph)


def _has_plain_sizes(graph: Graph) -> bool:
    given = {symbol for value in graph.inputs for dim in value.shape or () for symbol in sizes.symbols(dim)}
    shapes = {value.shape for node in graph.nodes for value in node.outputs if value.uses or value.used}
    return all(shape is not None and all(sizes.is_plain(dim, given) for dim in shape) for shape in shapes)


def _stays_in_dialect(context: Context) -> bool:
    return Target.of(context.model, context.options).dialect == context.model.dialect.name


def _has_fused_kernels(context: Context) -> bool:
    return context.model.dialect.kernels.fuses_by_option and _stays_in_dialect(context)


def _may_join_products(context: Context) -> bool:
    """Not where each product takes in its own bias and activation."""
    model = context.model
    if model.dialect.kernels.fuses_by_option or not _stays_in_dialect(context):
        return False
    return any(isinstance(node.op, (Product, Einsum)) and len(node.operands[0].uses) > 2 for node in model.nodes())


def _has_casts_to_join(context: Context) -> bool:
    """A port that is given the lower precision too needs no detour through float32."""
    options = context.options
    return bool(options.dtype and (options.input_types or options.output_types))


def _exposes_state(context: Context) -> bool:
    return context.options.expose_state


_KEEP_UPDATES = Step("keep_updates", when=lambda context: _exposes_state(context) and context.options.outputs)
_EXPOSE = Step("expose_state", when=_exposes_state)
_LIFT = Step("lift_functions", when=_has_object_graph)
OPTIMIZE = Pipeline(
    [
        _LIFT,
        _KEEP_UPDATES,
        Step("remove_saver", when=_may_freeze),
        Step("extract"),
        Step("inline", when=lambda context: context.model.functions),
        Step("freeze", when=_may_freeze),
        Step("simplify"),
        Step("refreeze", when=_has_frozen),
        _EXPOSE,
        Step("simplify", when=_exposes_state),
        Step("merge_entry_points", when=_has_lifted),
        Step("simplify", when=lambda context: context.trace.fired["merge_entry_points"]),
        Step("layout", when=_may_change_layout),
        Step("simplify", when=lambda context: context.trace.fired["layout"]),
        Step("settle", when=_may_be_unsettled),
        Step("join_products", when=_may_join_products),
        Step("fuse_kernels", when=_has_fused_kernels),
        Step("lower_precision", when=lambda context: context.options.dtype),
        Step("casts", when=_has_casts_to_join),
    ],
    refines_outputs=True,
)


def freezing(only: Sequence[str] = (), exclude: Sequence[str] = ()) -> Pipeline:
    steps = [_KEEP_UPDATES, Step("remove_saver"), Step("extract", {"keep_defaults": True})]
    return Pipeline([_LIFT, *steps, Step("freeze", {"only": only, "exclude": exclude}), _EXPOSE], refines_outputs=True)


@graph_pass(heeds=["fast_math", "strip_debug"])
def simplify(context: Context) -> None:
    """Run every default rule set, to one fixed point."""
    unsettled = True
    while unsettled:
        run_default_rules(context)
        remove_unneeded(context.model)
        unsettled = drop_unused_functions(context.model)
        if context.model.dialect.has_control_edges and any(node.controls for node in context.model.graph.nodes):
            # Whether an edge orders anything depends on nodes far from it, whose changes bring no rule back to it.
            before = context.trace.fired.total()
            if context.runs("remove_control_edges"):
                registry.find("remove_control_edges").function(context)
            unsettled |= context.trace.fired.total() > before


@graph_pass(heeds=["fast_math", "strip_debug"])
def run_rules(context: Context, *, sets: Sequence[str]) -> None:
    """Run just these rule sets, to their common fixed point."""
    defaults = [rules for rules in registry.default_rule_sets() if rules.name in sets]
    named = {rules.name: rules for rules in defaults} | {name: registry.find(name) for name in sets}
    if others := [name for name, entry in named.items() if not isinstance(entry, RuleSet)]:
        raise GirError(f"{others[0]} is not a rule set; run it as a pass")
    context.rewrite(*(rules for name, rules in named.items() if isinstance(rules, RuleSet) and context.runs(name)))


@graph_pass()
def settle(context: Context) -> None:
    """Infer types afresh, simplify and lay out again, until that changes nothing."""
    for _ in range(_MAX_SETTLING):
        fired = context.trace.fired.total()
        context.model.forget_types(notes_hold=True)
        for step in ("simplify", "layout"):
            if context.runs(step):
                registry.find(step).function(context)
        if context.trace.fired.total() == fired:
            break


@graph_pass()
def refreeze(context: Context) -> None:
    """Freeze the variables whose writers went with a branch that is never taken, and simplify, until none is left."""
    while True:
        frozen = context.trace.fired["freeze"]
        registry.find("freeze").function(context)
        if context.trace.fired["freeze"] == frozen or not context.runs("simplify"):
            break
        simplify(context)
