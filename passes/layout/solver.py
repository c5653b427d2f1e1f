"""Choosing layouts for whole regions of a graph, by a minimum cut."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from gir.errors import Decline
from gir.ir.graph import Graph
from gir.ir.node import Node, Value
from gir.ops.base import Op, Perm
from gir.ops.bookkeeping import ShapeN
from gir.ops.convolution import BiasAdd
from gir.ops.elementwise import Elementwise
from gir.ops.gradients import BiasAddGrad
from gir.ops.resize import Resize
from gir.ops.shapes import Shape, Transpose, inverse
from gir.ops.spatial import to_channels_first, to_channels_last
from gir.options import FOR_LAYOUT
from gir.passes.layout import flips as layout_flips
from gir.passes.layout.flips import Flip, Planner, channels_last, data_rank
from gir.passes.layout.regions import Cost, Region, nominal_bytes
from gir.passes.layout.webs import Arrangement, Web, link_perm, order, rearrange
from gir.passes.manager.context import Context
from gir.passes.manager.registry import RuleSet, graph_pass
from gir.rewrite.edit import Edit

if TYPE_CHECKING:
    from gir.targets.devices import LayoutRule

_RULE = "layout"
# Two is usual. A chain of regions halves with each, and unknown sizes could mislead the costs for ever.
_MAX_ROUNDS = 8


separate_shapes = RuleSet(
    "separate_shapes",
    "Read each shape in a node of its own. A convolution's gradient reads two in one, which ties their layouts.",
    default=False,
)


@separate_shapes.rule(ShapeN.of(...))
def separate_shape_list(b: Edit, node: Node) -> list[Value | None]:
    return [b(Shape(old.dtype), x) if old.used else None for old, x in zip(node.outputs, node.operands, strict=True)]


@graph_pass(heeds=FOR_LAYOUT)
def layout(context: Context, *, device: str = "") -> None:
    """Remove needless transposes and, for a device or a forced layout, choose each operator's data format.

    `device` is the profile to use if the options name none.
    """
    options = context.options
    wishes = Wishes(options.device or device, options.layout)
    if options.inputs_as or options.outputs_as:
        from gir.passes.layout.interface import change_interface

        change_interface(context, options.inputs_as, options.outputs_as)
    nodes = list(context.model.nodes()) if wishes.any else []
    if any(isinstance(node.op, ShapeN) for node in nodes) and any(map(wishes.displeased, nodes)):
        context.rewrite(separate_shapes)
    for graph in list(context.model.graphs()):
        _Solver(context, graph, wishes).run()
    if wishes.forced and (left := list(filter(wishes.overruled, context.model.nodes()))):
        listed = ", ".join(sorted({node.op_type for node in left}))
        context.note(f"{len(left)} node(s) cannot take {wishes.forced} in this format and are unchanged: {listed}")


def layout_name(op: Op) -> str:
    return "nhwc" if channels_last(op) else "nchw"


class Wishes:
    """What the target and the user want of the nodes that have a data format."""

    def __init__(self, device: str, forced: str | None) -> None:
        self.forced = forced
        self.any = bool(device or forced)
        if self.any:
            from gir.targets import devices

            self._profile = devices.load(device or "gpu")

    def rule(self, node: Node) -> LayoutRule:
        from gir.targets import devices

        data = next(value for value in (*node.outputs, *node.operands) if value is not None)
        rule = self._profile.for_node(node).layout_rule(node, data.dtype)
        if self.forced and (self.forced in rule.supports or not devices.placement(node)):
            return devices.LayoutRule(supports=(self.forced,))
        return rule

    def penalty(self, flip: Flip, op: Op) -> Cost | None:
        """A kernel that is given its slower layout is charged for transposing its own operands and results."""
        if isinstance(op, Resize):  # It names axes, not a format, but runtimes resize best with the channels first.
            return Cost() if channels_last(flip.node.op) or not op.channels_last else None
        if channels_last(op) is None or not self.any:
            return Cost() if channels_last(op) == channels_last(flip.node.op) else None
        rule = self.rule(flip.node)
        if layout_name(op) not in rule.supports and not _only_follows(op):
            return Cost(unsupported=1)
        if layout_name(op) in rule.supports and rule.prefers in (None, layout_name(op)):
            return Cost()
        moved = 0 if _only_follows(op) else sum(nominal_bytes(v, len(flip.perm)) for v in flip.moving)
        return Cost(bytes=moved, operators=1 + len(flip.moving) * bool(moved))

    def displeased(self, node: Node) -> bool:
        op = node.op
        if channels_last(op) is None or data_rank(node) < 3 or _only_follows(op) or isinstance(op, Resize):
            return False
        rule, name = self.rule(node), layout_name(op)
        return name not in rule.supports or rule.prefers not in (None, name)

    def overruled(self, node: Node) -> bool:
        return self.displeased(node) and self.rule(node).supports == (self.forced,)


def _only_follows(op: Op) -> bool:
    """A bias along the last axis is as common after a dense layer as after a convolution, and runs anywhere."""
    return isinstance(op, BiasAdd | BiasAddGrad) and op.channels_last


class _Solver:
    def __init__(self, context: Context, graph: Graph, wishes: Wishes) -> None:
        self._context, self._graph, self._wishes = context, graph, wishes
        self._planner = Planner()

    def run(self) -> None:
        """Each round makes the graph strictly cheaper; one that changes nothing proves the result settled."""
        self._join_neighbours()
        for _ in range(_MAX_ROUNDS):
            fired = self._context.trace.fired[_RULE]
            if not self._round() and fired == self._context.trace.fired[_RULE]:
                break

    def _round(self) -> bool:
        changed = False
        solved: set[Node] = set()
        for node in self._graph if self._wishes.any else ():
            if node.alive and node not in solved and self._wishes.displeased(node):
                perm = (to_channels_first if channels_last(node.op) else to_channels_last)(data_rank(node))
                region = Region(perm, self._planner, self._wishes.penalty)
                region.grow_from_node(node)
                solved.update(flip.node for flip in region.flips)
                changed |= self._apply(region)
        if changed:
            return True
        reached: set[tuple[Value, Arrangement, Perm]] = set()
        webs: dict[Node, Web] = {}
        for node in self._graph.sorted():  # The order that a saved model has, so that a second run finds the same.
            if node.alive and node not in webs and (link := link_perm(node)) is not None:
                web = self._tidy(Web(node.output, len(link), self._graph))
                webs.update((value.node, web) for value in web.arrangements if value is not web.root)
        waiting: set[Node] = set()  # For the next round, or a region that swallows its neighbours is solved for each.
        for node, web in webs.items():
            link = link_perm(node) if node.alive and node not in waiting else None
            if link is None or (changed and not _is_current(web)):
                continue
            source = node.operands[0]
            if (web.root, web.arrangements[source], link) not in reached:
                region = Region(link, self._planner, self._wishes.penalty)
                region.grow_from_web(web, source)
                reached |= region.reached
                if self._apply(region):
                    changed = True
                    waiting.update(value.node for value in region.webs)
        return changed

    @cached_property
    def _positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self._graph.sorted())}

    def _apply(self, region: Region) -> bool:
        flips = region.solve() if region.flips else []
        if not flips:
            return False
        # Producers go first, so that their readers find the flipped values.
        self._flip_all(sorted(flips, key=lambda flip: self._positions.get(flip.node, 0)))
        return True

    def _join_neighbours(self) -> None:
        """Move each transpose down to the next, if only functions of one operand lie between.

        No cut is needed to see that gain. A region, which has just two layouts, would only halve a chain of these.
        """
        for node in self._graph.sorted():
            link = self._own_transpose(x) if node.alive and len(node.inputs) == 1 and (x := node.inputs[0]) else None
            if not (link and _is_plain_function(node)):
                continue
            between = [node]
            while (reader := _only_reader(between[-1])) and _is_plain_function(reader):
                between.append(reader)
            if reader and isinstance(reader.op, Transpose) and link_perm(reader):
                flips = [self._planner.plan(each, inverse(link), len(link)) for each in between]
                if all(flips):
                    self._flip_all(filter(None, flips))

    def _own_transpose(self, x: Value) -> Perm | None:
        is_own = isinstance(x.op, Transpose) and x.used_once and x.node.graph is self._graph
        return link_perm(x.node) if is_own else None

    def _flip_all(self, flips: Iterable[Flip]) -> None:
        touched = [node for flip in flips for node in self._flip(flip)]
        tidied: set[Value] = set()
        for node in touched:
            if node.alive and (link := link_perm(node)) is not None and node.output not in tidied:
                tidied.update(self._tidy(Web(node.output, len(link), self._graph)).arrangements)

    def _flip(self, planned: Flip) -> Iterable[Node]:
        """Returns the nodes around which transposes may now cancel."""
        node = planned.node
        edit = Edit(self._graph, node, _RULE)
        try:
            # Its operands have changed since.
            flip = self._planner.plan(node, planned.move, len(planned.perm)) if node.alive else None
            if flip is None:
                raise Decline("it cannot work on transposed data")
            layout_flips.apply(flip, edit, self._context.trace)
        except Decline as reason:
            edit.discard()
            self._planner.stuck.add(node)
            self._context.trace.declined(_RULE, node, reason)
            return ()
        return [*edit.added, *edit.relieved]

    def _tidy(self, web: Web) -> Web:
        """Leave one value for each arrangement in use, made in one step and by a reshape where possible."""
        root, changed = web.root, False
        made = {web.arrangements[root]: root}
        by_order = {order(web.arrangements[root]): web.arrangements[root]}
        for value, wanted in web.arrangements.items():
            if value is root or value not in web.needed or not value.node.alive:
                continue
            source = wanted if wanted in made else by_order.get(order(wanted), web.arrangements[root])
            edit = Edit(self._graph, value.node, _RULE)
            try:
                direct = source != wanted and value.node.operands[0] is made[source]
                if not direct or (isinstance(value.op, Transpose) and order(source) == order(wanted)):
                    new = rearrange(edit, made[source], source, wanted)
                    if not (direct and isinstance(new.op, Transpose)):
                        edit.replace(value, new)
                        self._context.trace.commit(edit)
                        value, changed = new, True
            except Decline as reason:
                self._context.trace.declined(_RULE, value.node, reason)
            made.setdefault(wanted, value)
            by_order.setdefault(order(wanted), wanted)
        return Web(root, len(web.arrangements[root]), web.graph) if changed else web


def _only_reader(node: Node) -> Node | None:
    reader = node.output.consumers[0] if node.output.used_once else None
    return reader if reader and reader.graph is node.graph else None


def _is_plain_function(node: Node) -> bool:
    is_unary = isinstance(node.op, Elementwise) and len(node.operands) == 1 and not node.controls
    return is_unary and node.operands[0].dtype is node.output.dtype


def _is_current(web: Web) -> bool:
    return all(node is None or (node.alive and value.node.alive) for node, value in web.members())
