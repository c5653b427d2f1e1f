"""The job: optimize, measure the float model, and try plans until one meets the budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple

from gir.api.conversion.interface import interface_of
from gir.api.optimize import Job, optimize_for
from gir.api.quantization.error import Error, Reference, worst
from gir.api.quantization.report import Quantization
from gir.api.quantization.runtimes import deployed_answers, foreign_for
from gir.api.quantization.samples import Data, Sample, blame, held_out, made_up_samples, read_samples
from gir.api.quantization.trials import best_within
from gir.api.verify.runtimes import runtime_for
from gir.errors import GirError
from gir.io import formats
from gir.ir.model import Model
from gir.ops.quantization import Dequantize
from gir.options import Options
from gir.passes.manager.pipeline import Pipeline, Step
from gir.passes.quantize.halving import HalfPlanner
from gir.passes.quantize.keeping import Keeping
from gir.passes.quantize.planning import DEFAULT_BUDGET, IntegerPlanner, Planner
from gir.passes.quantize.ports import IntegerPorts
from gir.passes.quantize.preparing import SPELL_KERNELS, spell_product
from gir.passes.quantize.running import Feeds, Runner, outputs_of
from gir.passes.quantize.study import Study
from gir.targets import Target
from gir.targets.integers import Form, Scheme, scheme_for
from gir.text import listed

DEFAULT_HALF_BUDGET = 0.01
WEIGHT_BITS = {"int8": 8, "int4": 4}

_ENOUGH_HELD_OUT = 6  # Fewer may well miss a branch or a kind of input, so the other samples are measured too.
_PROBES = (3, 2)  # Runs backwards: one tells more if an output has many rows, as for the tokens of a text.


class Request(NamedTuple):
    """The keywords of `quantize` that are its own."""

    data: Data | None = None
    max_error: float | None = None
    weights: str | None = None
    keep: Sequence[str] = ()
    interpret: bool = False
    progress: Callable[[str], None] = lambda stage: None


def quantize(
    model: Model,
    data: Data | None = None,
    *,
    max_error: float | None = None,
    weights: str | None = None,
    keep: Sequence[str] = (),
    format: str | None = None,
    interpret: bool = False,
    progress: Callable[[str], None] = lambda stage: None,
    **options: Any,
) -> Quantization:
    """Optimize and quantize a model in place, within an error. If that cannot be done, the model is as it was.

    `data` is a folder of .npz files, one such file, or any iterable of dicts of arrays by input name. The model becomes
    one for `format`: by default its own or, if that has no integer forms, ONNX. The other keywords are `optimize`'s.
    """
    if format is None:
        is_own = options.get("dtype") or scheme_for(Target(model.dialect.name))
        format = model.format if is_own else "onnx"
    request = Request(data, max_error, weights, keep, interpret, progress)
    result, report = quantize_for(model.copy(), format, Job.of(**options), request)
    vars(model).update(vars(result))
    for graph in model.graphs():
        graph.model = model
    return report


def quantize_for(model: Model, format: str, job: Job, request: Request) -> tuple[Model, Quantization]:
    """Like `quantize`, but it uses the given model up."""
    options, progress = job.options, request.progress
    budget, bits = _checked(request, options)
    scheme = None if options.dtype else scheme_for(Target(formats.named(format).dialect, device=options.device))
    if scheme is None and not options.dtype:
        raise GirError(f"the format {format} has no integer forms that run fast; write an .onnx or a .tflite file")
    if bits == 4 and scheme and not scheme.has_blocks:
        raise GirError(f"gir writes no int4 weights for {scheme.name}; use --weights int8, or write an .onnx file")
    whole = scheme and scheme.in_integers_alone()
    ports = IntegerPorts(options, whole is not None)
    keeping = Keeping([request.keep] if isinstance(request.keep, str) else request.keep)
    progress("optimizing")
    apart = ports.rest.without("dtype")._replace(skip=(*options.skip, "join_products"))  # Each gets its own range.
    model, optimized = optimize_for(model, format, job._replace(options=apart, trace=keeping))
    if is_whole := ports.are_floats(model):
        if bits or request.data is None:
            raise GirError("quantized inputs and outputs need --data for their ranges, and do not go with --weights")
        scheme = whole
    notes = optimized.notes + (_prepare(model, scheme, bits, options, keeping) if scheme else [])
    kept, weight_bytes = keeping.nodes(model), _weight_bytes(model)

    installed = runtime_for(model, request.interpret)
    plain = Runner(model, foreign := foreign_for(model, installed))
    if request.data is None:
        fitted, held = made_up_samples(plain), list[Sample]()
        notes.append("the error is from made-up inputs, and may be far from the real one; give samples with --data")
    else:
        fitted, held = held_out(read_samples(request.data, plain, options.rename))
        notes += [] if held else ["the error is from the one sample that was fitted to, and will be larger on others"]
    planner: Planner
    if scheme is None:
        planner = HalfPlanner(model, options.only("dtype", "device", "target_format"), kept, foreign)
    else:
        study = Study(model, scheme, kept, bits, 0 if request.data is None else len(fitted), foreign)
        _refuse_if_idle(study)
        planner = IntegerPlanner(study, budget)
    checked = fitted if len(held) < _ENOUGH_HELD_OUT else []
    reference = _measure(planner, plain, fitted, held, progress)

    # A CPU's runtime would hide the rounding of 16-bit floats, and stand in badly for another device's.
    is_deployed = installed.is_real and scheme is not None and scheme.is_the_runtimes

    def answer(candidate: Model, optimized: bool) -> Iterable[Sequence[Any]]:
        feeds = _loaded([*checked, *held], progress, "measuring the error")
        if is_deployed:
            return deployed_answers(installed, candidate, feeds, optimized)
        return Runner(candidate, foreign, scheme.rounds_data_in_blocks if scheme else 0).answers(feeds)

    def measure(candidate: Model) -> list[Error]:
        """Integer operators that are in the file also run on the plain kernels, which round in another way."""
        ways = (True, False) if is_deployed and scheme and scheme.has_operators else (True,)
        return worst(reference.errors(answer(candidate, way), len(checked)) for way in ways)

    plan, result, errors = best_within(budget, planner, measure)
    forms, count = planner.forms(plan), len(held or fitted)
    if all(form is Form.FLOAT for form in forms.values()):
        notes.append("no layer gains from fewer bits, so the result is only optimized")
    notes += ports.apply(result) + (_float_operators(result) if is_whole else [])
    kind = "made-up input" if request.data is None else "held-out sample" if held else "sample"
    names = {value: name for name, value in interface_of(model).outputs.items()}
    return result, Quantization(
        {names.get(y, y.name): error.value for y, error in zip(outputs_of(model), errors, strict=True)},
        budget,
        f"{count} {kind}{'s' * (count > 1)} in {installed.name if is_deployed else 'the interpreter'}",
        (weight_bytes, _weight_bytes(result)),
        planner.speedup(plan),
        scheme.name + " for one row at a time" * bool(bits) if scheme else str(options.dtype),
        {node.title: form.value for node, form in forms.items()},
        {node.title: reason for node, reason in planner.reasons(plan).items()},
        notes,
    )


def _measure(
    planner: Planner, plain: Runner, fitted: Sequence[Sample], held: Sequence[Sample], progress: Callable[[str], None]
) -> Reference:
    """Run the float model: forwards on every sample, and backwards on a few."""
    reference = Reference(len(outputs_of(plain.model)))
    try:
        for answers in planner.calibrate(_loaded(fitted, progress, "calibrating")):
            reference.add(answers, is_kept=len(held) < _ENOUGH_HELD_OUT)
        for answers in plain.answers(_loaded(held, progress, "running the float model")):
            reference.add(answers, is_kept=True)
    except GirError:
        blame([*fitted, *held], plain)
        raise
    count = _PROBES[reference.has_many_rows]
    planner.weigh([fitted[i * len(fitted) // count].load() for i in range(count)], reference.spreads, progress)
    return reference


def _checked(request: Request, options: Options) -> tuple[float | None, int | None]:
    """The budget, and the bits of the weights if only those are to be quantized."""
    budget, weights = request.max_error, request.weights
    if budget is not None and not (isinstance(budget, Real) and 0 < budget < math.inf):
        raise GirError(f"--max-error takes a positive number, such as 0.05, not {budget!r}")
    if weights is not None and weights not in WEIGHT_BITS:
        raise GirError(f"--weights takes {' or '.join(WEIGHT_BITS)}, not {weights!r}")
    if weights and options.dtype:
        raise GirError("--weights and --dtype do not go together; choose one")
    default = None if weights else DEFAULT_HALF_BUDGET if options.dtype else DEFAULT_BUDGET
    return default if budget is None else float(budget), WEIGHT_BITS.get(weights or "")


def _prepare(model: Model, scheme: Scheme, bits: int | None, options: Options, keeping: Keeping) -> list[str]:
    """Spell out the layers, and move to an opset that has the operators. Returns notes."""
    steps: list[Any] = [spell_product]
    if model.opsets.get("", math.inf) < (needed := scheme.opsets[bits is not None]):
        if options.opset is not None:
            raise GirError(f"{'weights in blocks need' if bits else 'quantizing needs'} --opset {needed} or later")
        steps = [Step("inline"), Step("set_opset", {"version": needed}), *steps]
    if scheme.has_operators:
        steps.append(SPELL_KERNELS)
    fired = keeping.fired[spell_product.name]
    notes = Pipeline(steps).use_up(model, trace=keeping).notes
    if keeping.fired[spell_product.name] > fired:
        Pipeline("simplify").use_up(model, options.only("skip"), keeping)
    return notes


def _refuse_if_idle(study: Study) -> None:
    if not study.layers:
        reasons = [*dict.fromkeys(study.reasons.values())]
        why = (
            listed(reasons, 3, quote=False)
            if reasons
            else "it has no convolution, product or table with constant weights"
        )
        hint = "; --freeze-defaults makes them constant" * any("override" in reason for reason in reasons)
        raise GirError(f"no layer of the model can be quantized: {why}{hint}")


def _float_operators(model: Model) -> list[str]:
    """A note, for a model that was meant to have none."""
    nodes = (node for node in model.nodes() if node.inputs and not isinstance(node.op, Dequantize))
    kinds = [*dict.fromkeys(node.op_type for node in nodes if any(y.dtype.is_float for y in node.outputs))]
    return [f"these operators still compute in float: {listed(kinds, 10, quote=False)}"] * bool(kinds)


def _loaded(samples: Sequence[Sample], progress: Callable[[str], None], stage: str) -> Iterator[Feeds]:
    for count, sample in enumerate(samples):
        progress(f"{stage} {count + 1}/{len(samples)}")
        yield sample.load()


def _weight_bytes(model: Model) -> int:
    return sum(x.tensor.nbytes for node in model.nodes() if not node.inputs for x in node.outputs if x.tensor)
