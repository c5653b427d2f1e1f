"""What a pass is given."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from gir.errors import Decline
from gir.ir.model import Model
from gir.ir.node import Node
from gir.options import Options
from gir.rewrite.edit import Edit
from gir.rewrite.rules import MoreRules, Rewriter, Rule
from gir.rewrite.trace import Trace

if TYPE_CHECKING:
    from gir.ir.tensor import Array
    from gir.passes.manager.registry import Rules


class State(NamedTuple):
    """A variable that became ports: what one call gives as the `output`, the next takes as the `input`."""

    input: str
    output: str
    initial: Array | None  # For the first call, if the model says.


class Context:
    """What a pass is given: the model, the options, and where to say what it did."""

    def __init__(self, model: Model, options: Options, trace: Trace | None = None) -> None:
        self.model = model
        self.options = options
        self.trace = trace or Trace()
        self.notes: list[str] = []  # What the user should know about the result.
        self.conclusions: list[Callable[[Context], None]] = []  # What passes want done once the last has run.
        self.state: list[State] = []
        self.outputs_named = True  # False if the outputs are just the graph's sinks.

    def runs(self, name: str) -> bool:
        """Whether a pass, a rule set or a rule is not among those to skip."""
        return name not in self.options.skip

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    @contextmanager
    def attempt(self, edit: Edit, excuse: str = "") -> Iterator[Edit]:
        """Commit the edit after the block, unless either declines. With an excuse, the user is then told why."""
        try:
            yield edit
            self.trace.commit(edit)
        except Decline as reason:
            edit.discard()
            if excuse:
                self.note(f"{excuse}: {reason}")
            else:
                self.trace.declined(edit.rule, edit.root, reason)

    def rewrite(
        self, *rules: Rule | Rules, more: MoreRules | None = None, among: Container[Node] | None = None
    ) -> None:
        """Run rules over every graph of the model, to their common fixed point."""
        flat = [rule for entry in rules for rule in ([entry] if isinstance(entry, Rule) else entry.rules)]
        Rewriter([rule for rule in flat if self.runs(rule.name)], self.options, self.trace, more, among).run(self.model)
        while self.trace.failures:
            self.note(self.trace.failures.popitem()[1])
