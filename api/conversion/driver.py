"""Converting a model to another format."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from gir import dialects, dtypes
from gir.api.conversion.interface import Interface, interface_of, renamed, types_by_place, with_one_signature
from gir.api.loading import use_checkpoint
from gir.api.optimize import Job
from gir.dialects.base import Dialect
from gir.errors import GirError, warn
from gir.io import formats
from gir.ir.model import NEWEST_OPSET, OLDEST_OPSET, SERVING_KEY, Model, Signature, collector_paused
from gir.ops.elementwise import Cast
from gir.ops.lists import NewArray
from gir.ops.quantization import Dequantize
from gir.ops.quantized import Quantized
from gir.ops.sources import has_default
from gir.ops.state import Variable
from gir.options import FOR_FILE, FOR_LAYOUT, FOR_PORTS, Options, flag_of
from gir.passes.manager.context import Context
from gir.passes.manager.pipeline import Pipeline, Report, Step
from gir.passes.rules.cleanup.debugging import strip_debug
from gir.passes.standard import OPTIMIZE
from gir.rewrite.trace import Trace
from gir.targets import Target
from gir.text import listed

_FOR_THE_RESULT = (*FOR_LAYOUT, "dtype", *FOR_FILE)  # These wait until it exists.
_ASKED_FOR_BY = {
    "extract": ("inputs", "outputs", "input_shapes", "sizes", "signatures", "freeze_defaults"),
    "expose_state": ("expose_state",),
    "strip_debug": ("strip_debug",),
    "layout": FOR_LAYOUT,
    "lower_precision": ("dtype",),
}


def convert(model: Model, format: str, opset: int | None = None, **keywords: Any) -> Model:
    """A new model for that format. Across frameworks it is optimized; the other keywords are those of `optimize`.

    Its notes come as warnings.
    """
    result, report = convert_with_report(model.copy(), format, Job.of(**keywords, opset=opset))
    warn(report.notes)
    return result


def modify(model: Model, **options: Any) -> Report:
    """Change a model in place as the options ask, such as `set` and `rename`, without optimizing it."""
    return _within_framework(model, Job.of(**options), keeps_model=True)


def rewrite_for(
    model: Model, format: str, options: Options, rewrite: Callable[[Options], Report]
) -> tuple[Model, Report]:
    """Do a job that leaves converting to the writer. Options about the result wait until it has been converted."""
    later = options.only(*FOR_PORTS, *FOR_FILE)
    if formats.named(format).dialect == model.dialect.name or not any(later):
        return model, rewrite(options)
    report = rewrite(options.without(*FOR_PORTS, *FOR_FILE))
    result, conversion = convert_with_report(model, format, Job(later, trace=report.trace))
    return result, report.then(conversion)


@collector_paused()
def convert_with_report(model: Model, format: str, job: Job) -> tuple[Model, Report]:
    """Like `convert`, but it uses the given model up."""
    target, trace = formats.named(format), job.trace or Trace()
    options = job.options._replace(target_format=target.name)
    job = job._replace(options=options, trace=trace)
    if target.dialect == model.dialect.name:
        return model, _within_framework(model, job)
    from gir.api.conversion.translation import translate

    dialect = dialects.named(target.dialect)
    if options.opset is not None and not (dialect.has_opsets and OLDEST_OPSET <= options.opset <= NEWEST_OPSET):
        raise GirError(
            f"--opset is for ONNX output, which conversion writes in opsets {OLDEST_OPSET} to {NEWEST_OPSET}"
        )
    before = _prepare(model, job, dialect)
    outputs = options.outputs and (*options.outputs, *(state.output for state in before.state))
    interface = interface_of(model, options.inputs, outputs)
    input_types = types_by_place(interface.inputs, options, "input_types")
    output_types = types_by_place(interface.outputs, options, "output_types")
    interface = renamed(interface, options.rename)
    _check_distinct(interface, dialect)
    if dialect.needs_ranks and (rankless := [k for side in interface for k, v in side.items() if v.shape is None]):
        before.notes.append(
            f"{', '.join(map(repr, rankless))} may have any rank, which {dialect.kernels.runtime} accepts and "
            f"{dialect.title}'s checker does not; --input-shape declares one"
        )
    optional = [name for name, value in interface.inputs.items() if has_default(value)]
    if optional and not dialect.kernels.takes_defaults:
        before.notes.append(f"{listed(optional)} must be fed, since {dialect.title} has no defaults")
    result = translate(model, interface, dialect, options.opset, before)
    result.format, result.sources = target.name, model.sources
    options = options._replace(
        input_types={result.graph.inputs[place].name: dtype for place, dtype in input_types.items()},
        output_types={result.graph.outputs[place].value.name: dtype for place, dtype in output_types.items()},
    )
    report = before.then(_finish(result, interface, job.asking(options)))
    if any(isinstance(node.op, Dequantize) for node in result.nodes()):
        report = _for_integer_kernels(model, result, options, report)
    return result, report


def _within_framework(model: Model, job: Job, keeps_model: bool = False) -> Report:
    """A copy, changed only as far as the options ask."""
    options = job.options
    for name in ("fast_math", "skip"):
        if getattr(options, name):
            raise GirError(f"a copy within a framework runs no rules, so {flag_of(name)} is for `gir optimize`")
    steps = [Step(step) for step, names in _ASKED_FOR_BY.items() if any(getattr(options, name) for name in names)]
    if steps or options.changes_ports or options.opset is not None or job.passes is not None:
        return job.run(model, Pipeline(steps, refines_outputs=True), keeps_model)
    use_checkpoint(model, options.checkpoint)
    counts, context = model.operator_counts(), Context(model, options, job.trace)
    if options.metadata or options.strip_metadata:
        from gir.passes.interface.notes import describe

        with model.transaction() if keeps_model else contextlib.nullcontext():
            describe(context)
    return Report(counts, counts, [], context.trace, context.notes)


def _prepare(model: Model, job: Job, target: Dialect) -> Report:
    """Optimize the model in its own dialect, and leave nothing in it that the other has no form for."""
    options = with_one_signature(job.options.without(*_FOR_THE_RESULT, *FOR_PORTS, "opset"), model)
    cuts = {name: model.graph.find_value(name) for name in job.options.input_types}
    untyped = (name for name, value in cuts.items() if value and value.dtype is dtypes.unknown)
    options = options._replace(input_types={name: job.options.input_types[name] for name in untyped})
    strips = options.strip_debug or (job.passes is None and not {"simplify", "strip_debug"} & {*options.skip})
    report = job.asking(options._replace(strip_debug=strips)).run(model)
    if not options.strip_debug and any(report.trace.fired[rule.name] for rule in strip_debug.rules):
        report.notes.append(f"assertions, numeric checks and prints were left out, since {target.title} has none")
    if model.dialect.has_checkpoints:
        from gir.passes.tf.state.vocabularies import embed_vocabularies

        report.notes.extend(embed_vocabularies(model))
    # Only structured control flow can be translated.
    has_flow = model.dialect.back_edge_op_types and any(
        node.op.joins or node.op.bodies or isinstance(node.op, NewArray) for node in model.graph
    )
    lacks_ranks = (target.needs_ranks or target.kernels.plans_ahead) and any(
        value.shape is None for value in model.graph.inputs
    )
    if passes := ["infer_input_ranks"] * lacks_ranks + ["raise_control_flow"] * bool(has_flow):
        Pipeline([*passes, "simplify"]).use_up(model, options.only("target_format"), report.trace)
    if model.dialect.variables(model.graph) or any(isinstance(node.op, Variable) for node in model.graph):
        stateless = Pipeline("remove_unread_state simplify").use_up(model, options.only("target_format"), report.trace)
        report.notes.extend(stateless.notes)
    _refuse_state(model, target)
    return report


def _finish(result: Model, interface: Interface, job: Job) -> Report:
    """Optimize a model that was just translated, and give it the signature that its dialect needs."""
    options = job.options.only(*_FOR_THE_RESULT, "input_types", "output_types", "fast_math", "skip", "target_format")
    options = options._replace(opset=job.options.opset)  # Asking for one accepts its fused kernels.
    graph = result.graph
    report = OPTIMIZE.use_up(result, options, job.trace, job.after_each)
    skips_rounding = result.dialect.kernels.skips_half_rounding and not options.dtype
    if skips_rounding and any(isinstance(pin.value.op, Cast) for pin in graph.outputs):
        report = report._replace(after=Pipeline("keep_half_rounding").use_up(result, trace=job.trace).after)
    if not result.dialect.names_values:
        inputs = {key: graph.pin(value, "signature") for key, value in zip(interface.inputs, graph.inputs, strict=True)}
        outputs = {
            key: graph.pin(pin.value, "signature") for key, pin in zip(interface.outputs, graph.outputs, strict=True)
        }
        result.signatures[SERVING_KEY] = Signature(inputs, outputs)
    return report


def _for_integer_kernels(source: Model, result: Model, options: Options, report: Report) -> Report:
    from gir.passes.translate.integers import prescribes_integers
    from gir.targets.integers import scheme_for

    context = Context(result, options.only("fast_math", "skip"), report.trace)
    if Quantized not in result.dialect.emitters:
        scheme = scheme_for(Target.of(result, options))
        return report.then(Pipeline("make_weights_unsigned").run_in(context)) if scheme and scheme.saturates else report
    if prescribes_integers(source) and not options.fast_math:
        report.notes.append(
            f"the integer operators compute in float, since {result.dialect.kernels.runtime}'s kernels may round to "
            "other integers; --fast-math accepts that"
        )
        return report
    return report.then(Pipeline("fuse_integers").run_in(context))


def _refuse_state(model: Model, target: Dialect) -> None:
    if variables := [node.title for node in model.nodes() if isinstance(node.op, Variable)]:
        names = listed(variables, 10)
        if model.checkpoint is None and model.dialect.has_checkpoints:
            raise GirError(f"the variables {names} have no values; if there is a checkpoint, use --checkpoint")
        raise GirError(f"{target.title} cannot hold state that lasts between calls, as the variables {names} do")


def _check_distinct(interface: Interface, target: Dialect) -> None:
    inputs, outputs = interface
    for name in sorted(inputs.keys() & outputs.keys()):
        if inputs[name] is not outputs[name]:
            raise GirError(
                f"{name!r} names both an input and an output, which {target.title} cannot; name tensors with --outputs"
            )
