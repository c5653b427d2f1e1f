"""The job: optimize, measure the float model, and try plans until one meets the budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from gir.api.conversion.driver import optimize_for
from gir.api.conversion.interface import interface_of
from gir.api.optimize import Job
from gir.api.quantization.error import Error, Reference
from gir.api.quantization.report import Quantization
from gir.api.quantization.runtimes import deployed_answers, foreign_for
from gir.api.quantization.samples import Data, Sample, blame, made_up_samples, read_samples
from gir.api.verify.runtimes import Runtime, runtime_for
from gir.errors import GirError
from gir.io import formats
from gir.ir.model import Model
from gir.ir.node import Node
from gir.options import Options
from gir.passes.manager.pipeline import Pipeline, Step
from gir.passes.quantize.halving import HalfPlanner
from gir.passes.quantize.keeping import Keeping
from gir.passes.quantize.planning import IntegerPlanner, Planner
from gir.passes.quantize.preparing import spell_product
from gir.passes.quantize.running import Feeds, Foreign, Runner
from gir.passes.quantize.search import Plan
from gir.passes.quantize.study import Study
from gir.targets import Target
from gir.targets.integers import Form, Scheme, scheme_for
from gir.text import listed

DEFAULT_BUDGET, DEFAULT_HALF_BUDGET = 0.1, 0.01
WEIGHT_BITS = {"int8": 8, "int4": 4}

_HELD_OUT_EVERY, _MOST_HELD_OUT = 4, 64
_PROBES = (4, 2)  # Runs backwards: one tells more if an output has many rows, as for the tokens of a text.
_MAX_TRIALS = 8
_FIRST_AIM, _AIM = 0.5, 0.9  # Shares of the budget's square. Harms are first-order, and somewhat too low.
_WORTH_A_TRIAL = 0.95  # A bolder plan is tried if it costs less than this share.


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
        raise GirError(f"the format {format} has no integer forms that run fast; write an .onnx file")
    keeping = Keeping([request.keep] if isinstance(request.keep, str) else request.keep)
    progress("optimizing")
    model, optimized = optimize_for(model, format, job._replace(options=options.without("dtype"), trace=keeping))
    notes = optimized.notes + (_prepare(model, scheme, bits, options, keeping) if scheme else [])
    kept, weight_bytes = keeping.nodes(model), _weight_bytes(model)

    installed = runtime_for(model, request.interpret)
    foreign = foreign_for(model, installed)
    plain = Runner(model, foreign)
    samples = made_up_samples(plain) if request.data is None else read_samples(request.data, plain)
    held = (
        samples[1 :: max(_HELD_OUT_EVERY, math.ceil(len(samples) / _MOST_HELD_OUT))] if request.data is not None else []
    )
    fitted = [sample for sample in samples if sample not in held]
    planner: Planner
    if scheme is None:
        planner = HalfPlanner(model, options.only("dtype", "device", "target_format"), kept, foreign)
    else:
        study = Study(model, scheme, kept, bits, 0 if request.data is None else len(fitted), foreign)
        _refuse_if_idle(study)
        planner = IntegerPlanner(study, budget)

    reference = Reference(len(model.graph.outputs))
    try:
        for answers in planner.calibrate(_loaded(fitted, progress, "calibrating")):
            reference.add(answers, is_held=not held)
        for answers in plain.answers(_loaded(held, progress, "running the float model")):
            reference.add(answers, is_held=True)
    except GirError:
        blame(samples, plain)
        raise
    count = _PROBES[reference.has_many_rows]
    probes = [fitted[i * len(fitted) // count].load() for i in range(count)]
    planner.weigh(probes, reference.spreads, len(fitted), progress)

    # A CPU's runtime would hide the rounding of 16-bit floats, and stand in badly for another device's.
    runtime = installed if installed.is_real and scheme and scheme.is_the_runtimes else None
    trials = _Trials(planner, reference, held or fitted, runtime, foreign, scheme, progress)
    plan, result, errors = trials.best_within(budget)
    forms = planner.forms(plan)
    if all(form is Form.FLOAT for form in forms.values()):
        notes.append("no layer gains from fewer bits, so the result is only optimized")
    if request.data is None:
        notes.append("the error is from made-up inputs, and may be far from the real one; give samples with --data")
    elif not held:
        notes.append("the error is from the one sample that the result was fitted to, and will be larger on others")
    kind = "made-up input" if request.data is None else "held-out sample" if held else "sample"
    count = len(held or fitted)
    names = {value: name for name, value in interface_of(model).outputs.items()}
    return result, Quantization(
        {names.get(pin.value, pin.name): error.value for pin, error in zip(model.graph.outputs, errors, strict=True)},
        budget,
        f"{count} {kind}{'s' * (count > 1)} in {runtime.name if runtime else 'the interpreter'}",
        (weight_bytes, _weight_bytes(result)),
        planner.speedup(plan),
        scheme.name + " for one row at a time" * bool(bits) if scheme else str(options.dtype),
        {node.title: form.value for node, form in forms.items()},
        _by_title(planner.reasons(plan)),
        notes,
    )


def _checked(request: Request, options: Options) -> tuple[float | None, int | None]:
    """The budget, and the bits of the weights if only those are to be quantized."""
    budget, weights = request.max_error, request.weights
    if (
        budget is not None
        and not (isinstance(budget, int | float) or hasattr(budget, "dtype"))
        or not 0 < (1 if budget is None else budget) < math.inf
    ):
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


def _loaded(samples: Sequence[Sample], progress: Callable[[str], None], stage: str) -> Iterator[Feeds]:
    for count, sample in enumerate(samples):
        progress(f"{stage} {count + 1}/{len(samples)}")
        yield sample.load()


def _weight_bytes(model: Model) -> int:
    return sum(x.tensor.nbytes for node in model.nodes() if not node.inputs for x in node.outputs if x.tensor)


def _by_title(reasons: dict[Node, str]) -> dict[str, str]:
    return {node.title: reason for node, reason in reasons.items()}


class _Trials(NamedTuple):
    planner: Planner
    reference: Reference
    samples: Sequence[Sample]
    runtime: type[Runtime] | None
    foreign: Foreign | None
    scheme: Scheme | None
    progress: Callable[[str], None]

    def best_within(self, budget: float | None) -> tuple[Plan, Model, list[Error]]:
        """Each trial shows by how much the harms were misjudged, and so what the next may expect to do."""
        limit = math.inf if budget is None else budget
        best, allowed, nearest, too_much = None, _FIRST_AIM * limit**2, math.inf, math.inf
        tried: list[Plan] = []
        for trial in range(1 if budget is None else _MAX_TRIALS):
            plan = self.planner.plan(allowed)
            if plan in tried or (best and not _is_worth_trying(plan, best[0], trial)):
                break
            tried.append(plan)
            model = self.planner.write(plan)
            errors = self.reference.errors(self._answers(model, f"measuring plan {trial + 1}, sample"))
            reached = max((error.bound for error in errors), default=0)
            if reached <= limit:
                best = plan, model, errors
            else:
                nearest, too_much = min(nearest, reached), plan.harm
            caution = 1 if best else 0.5**trial  # Each miss makes the next retreat longer.
            ratio = _AIM * caution * limit**2 / max(reached, 1e-3 * limit) ** 2 if math.isfinite(reached) else 0.1
            allowed = min(plan.harm * ratio, _AIM * too_much)
            if best and too_much < math.inf:
                allowed = math.sqrt(best[0].harm * too_much)
        if best is None:
            raise GirError(
                f"no quantized model is within the error {limit:g}; the nearest had {nearest:.3g}. Raise --max-error"
            )
        return best

    def _answers(self, model: Model, stage: str) -> Iterable[Sequence[Any]]:
        feeds = _loaded(self.samples, self.progress, stage)
        if self.runtime is not None:
            return deployed_answers(self.runtime, model, feeds)
        return Runner(model, self.foreign, self.scheme.rounds_data_in_blocks if self.scheme else 0).answers(feeds)


def _is_worth_trying(plan: Plan, best: Plan, trials: int) -> bool:
    """Each further trial must promise more."""
    share = _WORTH_A_TRIAL**trials
    return plan.time < share * best.time or plan.size < share**4 * best.size
