"""Running passes in order."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gir.errors import GirError
from gir.passes import registry
from gir.passes.interface import settle_outputs
from gir.passes.prune import remove_unneeded
from gir.passes.registry import Context, graph_pass


class Step(NamedTuple):
    name: str
    parameters: Mapping[str, Any] = {}
    ignore_errors: bool = False  # If it fails, the model is left exactly as it was.


class StepReport(NamedTuple):
    name: str
    seconds: float
    operators: int  # Afterwards.


Hook = Callable[[Step, Context], None]

OPTIMIZE = (Step("extract"), Step("simplify"))


@graph_pass()
def simplify(context: Context) -> None:
    """Run every default rule set, to one fixed point."""
    context.rewrite(*(rules for rules in registry.default_rule_sets() if rules.name not in context.skipped))
    remove_unneeded(context.model)


def run(context: Context, steps: Sequence[Step], after: Hook | None = None) -> list[StepReport]:
    """Run the steps on the context's model, and call `after` following each."""
    model = context.model
    passes = [registry.find(step.name) for step in steps]
    settle_outputs(context)
    reports = []
    for step, entry in zip(steps, passes, strict=True):
        if step.name in context.skipped:
            continue
        start = time.perf_counter()
        if not step.ignore_errors:
            _run_step(context, step, entry)
        else:
            try:
                with model.transaction():
                    _run_step(context, step, entry)
            except GirError as error:
                context.note(f"{step.name} failed and was skipped: {error}")
        reports.append(StepReport(step.name, time.perf_counter() - start, model.operator_counts().total()))
        if after is not None:
            after(step, context)
    return reports


def _run_step(context: Context, step: Step, entry: registry.Pass) -> None:
    if entry.dialect not in (None, context.model.dialect.name):
        raise GirError(f"{step.name} is only for {entry.dialect} models")
    entry.function(context, **step.parameters)
