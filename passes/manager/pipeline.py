"""Passes in an order, as a value, and the report of a run."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from gir.errors import GirError, did_you_mean
from gir.ir import checker
from gir.ir.model import Model, collector_paused
from gir.options import FOR_FILE, FOR_LAYOUT, FOR_PORTS, Options, flag_of
from gir.passes.inline import seal_functions
from gir.passes.interface.boundary import settle_outputs
from gir.passes.manager import registry
from gir.passes.manager.context import Context, State
from gir.passes.manager.plugins import load_plugins
from gir.passes.manager.registry import Pass, Rules
from gir.rewrite.rules import Rule
from gir.rewrite.trace import Trace

_DEFAULT_OPTIONS = Options()
# The options that only some passes act on, each with the usual one.
_HEEDED_BY = {
    **dict.fromkeys(("input_shapes", "sizes", "freeze_defaults"), "extract"),
    **dict.fromkeys(FOR_LAYOUT, "layout"),
    "expose_state": "expose_state",
    "dtype": "lower_precision",
    "fast_math": "simplify",
    "strip_debug": "strip_debug",
}
_REFUSED_LATE = (
    "input_shapes",
    "signatures",
    "opset",
    "set",
    "sizes",
    "metadata",
    "expose_state",
    *FOR_PORTS,
)
_NAMING_STEPS = ("remove_saver", "extract", "inline", "freeze", "simplify", "refreeze")  # Running them again is safe.


class Step(NamedTuple):
    """One pass of a pipeline, with its parameters."""

    name: str
    parameters: Mapping[str, Any] = {}
    ignore_errors: bool = False  # If it fails, the model is left exactly as it was.
    when: Callable[[Context], object] | None = None  # Whether it has anything to do, asked when its turn comes.
    unregistered: Pass | None = None  # The pass, unless its name leads to it.

    @property
    def entry(self) -> Pass:
        return self.unregistered or registry.find(self.name)

    def is_due(self, context: Context) -> bool:
        return self.when is None or bool(self.when(context))


class StepReport(NamedTuple):
    name: str
    seconds: float
    operators: int  # Afterwards.


class Report(NamedTuple):
    """What a run did: operators before and after, each pass, each rule, and notes for the user."""

    before: Counter[str]  # Operators by type.
    after: Counter[str]
    steps: list[StepReport]
    trace: Trace
    notes: list[str]
    state: Sequence[State] = ()  # What `expose_state` made.

    def then(self, later: Report) -> Report:
        """Both runs as one."""
        steps, notes, state = self.steps + later.steps, self.notes + later.notes, (*self.state, *later.state)
        return Report(self.before, later.after, steps, later.trace, notes, state)

    def to_json(self) -> dict[str, Any]:
        return {
            "operators_before": dict(self.before.most_common()),
            "operators_after": dict(self.after.most_common()),
            "passes": [step._asdict() for step in self.steps],
            "rules": dict(self.trace.fired.most_common()),
            "notes": self.notes,
        } | ({"state": {state.input: state.output for state in self.state}} if self.state else {})

    def __str__(self) -> str:
        return "\n".join([f"{self.before.total()} operators -> {self.after.total()}", *self.notes])


Hook: TypeAlias = Callable[[Step, Context], None]
Entry: TypeAlias = "str | Step | Pass | Rule | Sequence[Rule] | Callable[..., Any] | Pipeline"


class Pipeline:
    """Passes in an order. Each is a name or a script, a function of a `Context`, a rule, or another pipeline.

    Rules in a list of their own share one fixed point. Nothing needs to be registered.
    """

    def __init__(self, entries: Entry | Iterable[Entry], refines_outputs: bool = False) -> None:
        """If it `refines_outputs`, those are saved with their best inferred shapes even if no pass changes a node."""
        listed = entries if isinstance(entries, Iterable) and not isinstance(entries, str | Step) else [entries]
        self.steps = tuple(step for entry in listed for step in _steps_of(entry))
        self.refines_outputs: bool = refines_outputs or (isinstance(entries, Pipeline) and entries.refines_outputs)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __add__(self, later: Entry | Iterable[Entry]) -> Pipeline:
        return Pipeline([*self, *(other := Pipeline(later))], self.refines_outputs or other.refines_outputs)

    def __repr__(self) -> str:
        return f"Pipeline({[step.name for step in self]})"

    @collector_paused()
    def run(
        self,
        model: Model,
        options: Options = _DEFAULT_OPTIONS,
        trace: Trace | None = None,
        after_each: Hook | None = None,
    ) -> Report:
        """Run the passes on a model, in place. If the options are refused, the model is as it was."""
        # These can be held against the model only once it has begun to change.
        graph, is_named = model.graph, options.inputs or options.outputs
        cuts = options.inputs and set(map(graph.find_value, options.inputs)) != set(graph.inputs)
        may_be_refused = cuts or any(getattr(options, name) for name in _REFUSED_LATE)
        is_unsure = model.signatures or model.functions or not all(map(graph.find_node, options.outputs or ()))
        with model.transaction() if may_be_refused or (is_named and is_unsure) else _UNGUARDED:
            return self.use_up(model, options, trace, after_each)

    @collector_paused()
    def use_up(
        self,
        model: Model,
        options: Options = _DEFAULT_OPTIONS,
        trace: Trace | None = None,
        after_each: Hook | None = None,
    ) -> Report:
        """Like `run`, for a model that nobody needs any more if this fails."""
        load_plugins()
        model.check()
        context, pipeline = Context(model, options := _checked(options), trace), self
        is_made_for_it = model.stored is None and not model.functions and model.opsets.get("") == options.opset
        if options.opset is not None and not is_made_for_it:  # Moving it would forget what a conversion knew.
            pipeline = Pipeline([Step("inline"), Step("set_opset", {"version": options.opset}), self])
        report = pipeline.run_in(context, after_each)
        model.optimized |= self.refines_outputs or model.edited
        return report

    def run_in(self, context: Context, after_each: Hook | None = None) -> Report:
        """Run within a job that is under way, on a model that may be broken."""
        model, before, reports = context.model, context.model.operator_counts(), []
        steps = [step for step in self if context.runs(step.name)]
        for step in self:
            if not (step.unregistered or registry.is_known(step.name)):
                registry.find(step.name)  # Refuses it, before any work is done.
        _refuse_unheeded(context, steps)
        if model.functions:
            seal_functions(model, model.nodes())
        asked = context.options
        if asked.input_shapes or asked.sizes:
            after_each = _checking_sizes(model, after_each)
        lifts = any(step.name == "lift_functions" and step.is_due(context) for step in steps)
        settle_outputs(context, lifts, partial(_simplify_without, steps))
        if asked.sizes or any(getattr(asked, name) for name in FOR_PORTS):
            from gir.passes.interface.adapting import adapt_interface

            adapt_interface(context)
        for step in steps:
            if step.is_due(context):
                start = time.perf_counter()
                _run_step(context, step)
                reports.append(StepReport(step.name, time.perf_counter() - start, model.operator_counts().total()))
                if after_each is not None:
                    after_each(step, context)
        for conclude in context.conclusions:
            conclude(context)
        if any(getattr(asked, name) for name in FOR_FILE):
            from gir.passes.interface.notes import describe

            describe(context)
        return Report(before, model.operator_counts(), reports, context.trace, context.notes, context.state)


_UNGUARDED = contextlib.nullcontext()


def _steps_of(entry: Any) -> Iterable[Step]:
    if isinstance(entry, str):
        from gir.passes.manager.script import parse

        load_plugins()
        return parse(entry)
    if isinstance(entry, Step | Pipeline):
        return [entry] if isinstance(entry, Step) else entry
    if isinstance(entry, Rule | list | tuple):
        rules = [rule for each in ([entry] if isinstance(entry, Rule) else entry) for rule in _rules_of(each)]
        entry = Rules("+".join(dict.fromkeys(rule.name for rule in rules)), "", rules)
    elif callable(entry):
        entry = registry.pass_of(entry)
    if not isinstance(entry, Pass):
        raise GirError(f"a pipeline takes names, functions and rules, not {entry!r}")
    return [Step(entry.name, unregistered=entry)]


def _rules_of(entry: Any) -> list[Rule]:
    if isinstance(entry, Rule):
        return [entry]
    found = [step.entry for step in _steps_of(entry)]
    if others := [each.name for each in found if not isinstance(each, Rules)]:
        raise GirError(f"only rules can share a fixed point, and {others[0]} is a pass")
    return [rule for each in found if isinstance(each, Rules) for rule in each.rules]


def _checked(options: Options) -> Options:
    options = options.checked()
    if options.checkpoint:
        raise GirError("a pipeline opens no checkpoint; use `gir.optimize(model, passes=pipeline, checkpoint=...)`")
    if options.device:
        from gir.targets import devices

        devices.load(options.device)
    if not all(map(registry.is_known, options.skip)):
        passes = registry.all_passes()
        known = [*passes, *(rule.name for each in passes.values() if isinstance(each, Rules) for rule in each.rules)]
        for name in options.skip:
            if name not in known:
                raise GirError(f"there is no pass or rule {name!r} to skip{did_you_mean(name, known)}")
    return options


def _simplify_without(steps: Sequence[Step], context: Context, missing: Collection[str]) -> None:
    """Run the job as it ran when a message named these tensors, which only its rules make."""
    if all(step.name != "simplify" for step in steps):
        return
    graph, options = context.model.graph, context.options
    inputs, outputs = ([name for name in names if name not in missing] for names in (options.inputs, options.outputs))
    held = [graph.pin(graph.find_value(name) or graph.node(name.removeprefix("^")), "cut") for name in outputs]
    earlier = options.only("skip", "fast_math", "strip_debug", "freeze_defaults", "target_format")
    earlier = earlier._replace(inputs=inputs, outputs=outputs if len(outputs) == len(options.outputs) else ())
    trial = Context(context.model, earlier, context.trace)
    trial.notes = context.notes
    Pipeline([step for step in steps if step.name in _NAMING_STEPS]).run_in(trial)
    for pin in held:
        graph.unpin(pin)


def _checking_sizes(model: Model, after_each: Hook | None) -> Hook:
    """The hook, and a check of the inputs' sizes once they have changed, before any rule builds on them."""
    declared = {value.node: value.shape for value in model.graph.inputs}
    unchecked = {node: node.attrs for node in declared}

    def hook(step: Step, context: Context) -> None:
        if any(node.attrs is not attrs for node, attrs in unchecked.items()):
            from gir.passes.interface.sizes import check_input_sizes

            unchecked.clear()
            check_input_sizes(context, declared)
        if after_each is not None:
            after_each(step, context)

    return hook


def _refuse_unheeded(context: Context, steps: Sequence[Step]) -> None:
    steps = sorted(steps, key=lambda step: step.when is not None)  # Asking a step imports it, so first those that run.
    for option, usual in _HEEDED_BY.items():
        if getattr(context.options, option):
            is_skipped = usual == "strip_debug" and not context.runs(usual)
            heeded = "input_shapes" if option == "sizes" else option  # That is what passes see them as.
            if is_skipped or not any(step.entry.heeds(heeded) for step in steps):
                raise GirError(f"{flag_of(option)} would do nothing, since the pass {usual!r} does not run")


def _run_step(context: Context, step: Step) -> None:
    entry, model = step.entry, context.model
    context.trace.begin(step.name, model)
    try:
        with model.transaction() if step.ignore_errors else _UNGUARDED:
            if entry.dialect not in (None, model.dialect.name):
                raise GirError(f"{step.name} is only for {entry.dialect} models")
            entry.function(context, **step.parameters)
            if checker.strict:
                checker.assert_model_sound(step.name, model)
    except GirError as error:
        if not step.ignore_errors:
            raise
        context.note(f"{step.name} failed and was skipped: {error}")
