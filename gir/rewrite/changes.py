"""What an edit may do beside replacing values: change, rewire, rename and remove the nodes that are there."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from gir.dialects.nesting import nesting_of
from gir.ir import checker
from gir.ir.graph import Graph
from gir.ir.node import Node, Origin, Pin, Value
from gir.ir.traversal import descendants
from gir.ops.base import Op
from gir.options import Options
from gir.rewrite.builder import Builder


class Changes(Builder):
    """Each is only noted, and made when the edit is committed: after its replacements, and in this order.

    Nodes that lose their last reader on the way go too.
    """

    def __init__(self, graph: Graph, root: Node | None, rule: str, options: Options, lowering: bool) -> None:
        super().__init__(graph, lowering, root, options)
        self.rule = rule
        self.is_proven = False  # Its edges are checked only under GIR_STRICT, since that may search the whole graph.
        self.steps: list[Callable[[], object]] = []
        self.affected: list[Node] = []  # After the commit: old nodes that changed, or whose inputs did.
        self.loose: list[Node] = []  # Nodes that the steps have taken a reader from.
        self.new_inputs: dict[Node, list[Value | None]] = {}
        self.new_controls: dict[Node, list[Node]] = {}
        self.redirections: list[tuple[Value, Value]] = []
        self.previews: dict[Node, Node] = {}  # Changed nodes, each with a twin that is as it will be.
        self.doomed: set[Node] = set()
        self.dropped: list[Value] = []  # Results that nothing may read afterwards.
        self.claims: dict[Value | Node, str] = {}  # The names that must be had exactly.

    def change(
        self,
        node: Node,
        *,
        op_type: str | None = None,
        inputs: Iterable[Value | None] | None = None,
        controls: Iterable[Node] | None = None,
        attrs: Mapping[str, Any] | None = None,
        results: Sequence[int] | None = None,
    ) -> None:
        """Change a node in place, so that it keeps its name and its readers.

        An attribute that is None is removed, and `results` are the positions of those that stay.
        """
        graph = node.graph
        read = None if inputs is None else [value and self.adopt(value) for value in inputs]
        waits = None if controls is None else list(controls)
        if read is not None:
            self.new_inputs[node] = list(read)
        if waits is not None:
            self.new_controls[node] = list(waits)
        if results is not None:
            self.dropped += [value for value in node.outputs if value.index not in results]
        elif not self.is_proven and (op_type or attrs or read is not None):
            self.previews[node] = twin = self.previews.get(node, node).preview(op_type, read)
            twin.update_attrs(attrs or {})

        def step() -> None:
            before = node.sources()
            if read is not None:
                graph.set_inputs(node, read)
            if waits is not None:
                graph.set_controls(node, waits)
            if results is not None:
                graph.keep_results(node, results)
            if attrs:
                graph.set_attrs(node, attrs)
            if op_type is not None:
                graph.set_op_type(node, op_type)
                node.origin = Origin(self.rule, (node.title,))
            remaining = set(node.sources())
            self.loose += [source for source in before if source not in remaining]
            self.affected.append(node)

        self.steps.append(step)

    def redirect(self, old: Value, new: Value, uses: Iterable[tuple[Node, int]] | None = None) -> None:
        """Have the readers of `old`, or just these, read `new`. Names and pins stay, so an output is not affected."""
        new, chosen = self.adopt(new), list(old.uses if uses is None else uses)
        for reader, position in chosen:
            if reader not in self.new_inputs:
                self.new_inputs[reader] = list(reader.inputs)
            self.new_inputs[reader][position] = new
        self.redirections.append((old, new))
        self.loose += [old.node, new.node] if chosen else []
        self.steps.append(lambda: old.node.graph.redirect(old, new, [use for use in chosen if use in old.uses]))

    def hand_over(self, node: Node, heirs: Sequence[Node]) -> None:
        """Have whatever waits for the node wait for these in its place."""
        for follower in node.followers or ():
            if follower not in self.new_controls:  # Only a check needs those that it has, and they may be thousands.
                self.new_controls[follower] = list(follower.controls) if checker.strict or not self.is_proven else []
            self.new_controls[follower] += heirs

        def step() -> None:
            self.affected += node.followers or ()
            for follower in list(node.followers or ()):
                node.graph.replace_control(follower, node, heirs)
            self.loose.append(node)

        self.steps.append(step)

    def move_pins(self, pins: Iterable[Pin], target: Value | Node) -> None:
        """Have these outputs, signatures or collections refer to something else."""
        self.steps += [partial(self.graph.move_pin, pin, target) for pin in pins]

    def rename(self, target: Node | Value, name: str) -> None:
        """Give it this name, which must be free once the edit is done."""
        node = target.node if isinstance(target, Value) else target
        self._claim(target, name)
        named, name = target if self.dialect.names_values else node, self.dialect.legal_name(name)

        def step() -> None:
            if node.alive and named.name != name:
                node.graph.rename(named, node.graph.fresh_name(name))

        self.steps.append(step)

    def _claim(self, target: Node | Value, name: str) -> None:
        """A name that the format forbids has to change anyway."""
        if name and name == self.dialect.legal_name(name):
            self.claims[target.node if isinstance(target, Value) and not self.dialect.names_values else target] = name

    def remove(self, nodes: Iterable[Node], unless_used: bool = False) -> None:
        """Remove nodes, even if they have effects. Their readers must be gone by then, or go with them."""
        doomed = list(nodes)
        self.doomed.update(() if unless_used else doomed)

        def step() -> None:
            for node in doomed:
                if node.alive and not (unless_used and node.used):
                    self.loose += node.sources()
                    node.graph.remove(node)

        self.steps.append(step)

    def drop_control_output(self, node: Node, heirs: Iterable[Node] = ()) -> None:
        """Let its graph finish without running the node, but not without running these."""
        graph, waits = node.graph, list(heirs)

        def step() -> None:
            for pin in [pin for pin in graph.control_outputs if pin.target is node]:
                graph.control_outputs.remove(pin)
                graph.unpin(pin)
            for heir in waits:
                if not any(pin.target is heir for pin in graph.control_outputs):
                    graph.add_output(heir)
            graph.edited = True
            self.loose.append(node)
            self.affected += [node, *waits]

        self.steps.append(step)

    def narrow_body(self, body: Graph, inputs: Collection[int], outputs: Sequence[int]) -> None:
        """Keep only the inputs and outputs at these positions, and what is between them."""

        def step() -> None:
            pins, dropped = body.outputs, [x.node for position, x in enumerate(body.inputs) if position not in inputs]
            body.outputs, body.edited = [pins[position] for position in outputs], True
            for pin in set(pins).difference(body.outputs):
                body.unpin(pin)
            self.loose += body.remove_unused(body.nodes)
            for node in descendants(dropped):  # The arguments, and any cycle of TF1 control flow that they kept alive.
                body.remove(node)
            body.bound = {value: kind for value, kind in body.bound.items() if value.node.alive}

        self.steps.append(step)

    def narrow(self, node: Node, inputs: Sequence[int], results: Sequence[int]) -> None:
        """Keep only these of the inputs and results of a call, branch or loop, once its bodies have been narrowed."""
        op, old = node.op, node.inputs
        # What a dropped operand waited for, the node must still wait for.
        waits = [x.node for position, x in enumerate(old) if x and position not in inputs and x.node.gated]
        kept = [old[position] for position in inputs]
        self.change(node, inputs=kept, controls=[*node.controls, *waits], results=results)
        self.steps.append(lambda: node.graph.set_attrs(node, nesting_of(self.model).restate(node, op, results)))

    def widen(self, node: Node, op: Op, inputs: Sequence[Value], results: int) -> None:
        """Give further inputs and results to a call, branch or loop that was `op` until its bodies got theirs."""
        graph, every = node.graph, range(len(node.outputs) + results)
        self.change(node, inputs=[*node.inputs, *inputs])
        self.previews.pop(node, None)
        self.steps.append(lambda: graph.add_results(node, results))
        self.steps.append(lambda: graph.set_attrs(node, nesting_of(self.model).restate(node, op, every)))

    def revisit(self, nodes: Iterable[Node]) -> None:
        """Have rules look at these again, although they do not change. They are listed only at the commit."""
        self.steps.append(lambda: self.affected.extend(nodes))
