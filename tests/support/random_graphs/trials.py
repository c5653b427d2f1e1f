"""Putting gir to work on a random graph, with the real runtimes as judges."""

import copy
import random
import traceback
import zlib
from collections import Counter
from typing import NamedTuple

import litert
import numpy as np
import onnx
import referees

import gir
from gir import AnswersChanged, ops, run_verified, sizes
from gir.api.run import run
from gir.passes.translate.refusals import Unsupported
from random_graphs.generator import STEPS, generate

TOLERANCE = 2e-5
# Each runtime has its own idea of the mean of nothing, and of a window that is larger than the data.
_UNDEFINED_IN_CORNERS = (ops.ReduceMean, ops.MaxPool, ops.AveragePool)


class Failure(NamedTuple):
    check: str
    message: str


class Tally(NamedTuple):
    fired: Counter
    refused: Counter


def options_for(case, format, seed):
    rng = random.Random(f"{seed} options")
    options = {} if format == "onnx" else {"outputs": list(case.outputs)}
    if case.finite and rng.random() < 0.15 and not any(x.dtype.kind != "f" for x in case.outputs.values()):
        options["fast_math"] = not case.is_extreme
    if rng.random() < 0.2:
        options["strip_debug"] = True
    if format == "onnx" and rng.random() < 0.35:
        options["opset"] = rng.choice([9, 10, 11, 12, 13, 15, 17, 18, 19, 20, 21, 23, 23, 24])
    return options


class Judge:
    """The original's answers, on the samples that it was built with and on the corners where it runs."""

    def __init__(self, case):
        self.case, self.names = case, list(case.outputs)
        self.original = referees.runner(case.message, self.names)
        self.samples = [(feeds, [x.arrays[i] for x in case.outputs.values()]) for i, feeds in enumerate(case.feeds)]
        corners = [(feeds, found) for feeds in case.corners if (found := _answers(self.original, feeds))]
        # What layers make of infinities, such as the maximum of nothing, is not defined.
        self.corners = [corner for corner in corners if not case.finite or all(map(_is_moderate, corner[1]))]

    def check(self, message, tally, signed=False, may_refuse_nothing=False):
        """A result must give the same answers, and do so as users run it wherever the original does."""
        if isinstance(message, onnx.ModelProto):
            fault = _checkers_objection(message)
            assert not fault or _checkers_objection(self.case.message), fault
            inputs = [value.name for value in message.graph.input]
        else:
            inputs = [node.name for node in message.node if node.op == "Placeholder"]

        def fed(feeds):
            return {name: feeds[name.removesuffix(":0")] for name in inputs}

        runner = referees.runner(message, self.names)
        for feeds, wanted in self.samples + self.corners:
            meets_nothing = not all(np.size(x) for x in (*feeds.values(), *wanted))
            if may_refuse_nothing and meets_nothing and not _answers(runner, fed(feeds)):
                tally.refused["a kernel that was asked for takes no empty tensor"] += 1
            else:
                self.compare(feeds, wanted, runner(fed(feeds)), signed)
        # The runtimes' optimizers take liberties with infinities and empty tensors, and reorder arithmetic.
        is_plain = self.case.finite and not self.case.is_extreme and all(map(np.size, self.case.feeds[0].values()))
        for feeds, wanted in self.samples[:1] if is_plain else ():
            try:
                self.compare(feeds, wanted, referees.runner(message, self.names, optimizing=True)(fed(feeds)))
            except Exception as error:
                if self.survives_its_own_runtime() and _answers(runner, fed(feeds)):
                    raise AssertionError(f"as users run it: {error}") from error
                tally.refused["the runtime's optimizer breaks the original too"] += 1

    def check_on_litert(self, content, tally, stage=""):
        """One interpreter takes all the samples, so that what a call leaves behind shows in the next."""
        samples = self.samples + self.corners
        full = [sample for sample in samples if self._has_elements(sample)]
        self._check_calls(litert.caller(content), full, tally, f"{stage}on LiteRT")
        solid = [sample for sample in full if not litert.meets_nothing(content, sample[0])]  # XNNPACK takes no others.
        self._check_calls(litert.caller(content, xnnpack=True), solid, tally, f"{stage}with XNNPACK")
        has_softmax = any("SOFTMAX" in name for name in gir.load(content).operator_counts())  # Of nothing, it crashes.
        for sample in () if has_softmax else samples:
            if not self._has_elements(sample):  # A refusal may leave an interpreter unfit for use.
                self._check_calls(litert.caller(content), [sample], tally, f"{stage}on LiteRT")

    def check_by_position(self, message, tally):
        run, names = referees.runner(message), [value.name for value in message.graph.input]

        def call(feeds):
            return run({name: feeds[name.removesuffix(":0")] for name in names})

        self._check_calls(call, self.samples + self.corners, tally, "converted back")

    def _check_calls(self, call, samples, tally, stage):
        for feeds, wanted in samples:
            try:
                results = call(feeds)
            except Exception as error:
                assert not self._has_elements((feeds, wanted)), f"{stage}: {' '.join(str(error).split())[-400:]}"
                tally.refused[f"{stage}, a kernel takes no empty tensor"] += 1
                continue
            if not self.case.finite:  # LiteRT's kernels clamp infinities and drop NaNs, so only the types must agree.
                wanted, results = ([np.zeros_like(x) for x in side] for side in (wanted, results))
            try:
                self.compare(feeds, wanted, results)
            except AssertionError as error:
                raise AssertionError(f"{stage}: {error}") from None

    def _has_elements(self, sample):
        return all(map(np.size, (*sample[0].values(), *sample[1])))

    def optimized(self, options, tally):
        if "result" not in vars(self):
            self.result = _optimized(self.case.message, options, tally)[0]
        return self.result

    def only(self, samples):
        other = copy.copy(self)
        other.samples, other.corners = list(samples), []
        return other

    def without_corners(self, undefined):
        dims = [dim for node in undefined for dim in node.operands[0].shape or ()]
        is_full = all(sizes.differ(dim, 0) or (dim != 0 and sizes.is_plain(dim, sizes.symbols(dim))) for dim in dims)
        return self.only(sample for sample in self.samples if is_full and all(map(np.size, sample[0].values())))

    def survives_its_own_runtime(self):
        feeds, wanted = self.samples[0]
        try:
            self.compare(feeds, wanted, referees.runner(self.case.message, self.names, optimizing=True)(feeds))
        except Exception:
            return False
        return True

    def compare(self, feeds, answers, results, signed=False):
        shapes = [x.shape for x in feeds.values()]
        for position, (name, x) in enumerate(self.case.outputs.items()):
            wanted, got = np.asarray(answers[position]), np.asarray(results[position])
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"{name} is {got.shape} on {shapes}"
            is_float = wanted.dtype.kind == "f"
            close = referees.is_close(got, wanted, TOLERANCE) if is_float else got == wanted
            if not close.all() and not (is_float and not x.exact and self._is_noise(feeds, position, wanted, got)):
                raise AssertionError(f"{name} on {shapes}: {got[~close][:3]} in place of {wanted[~close][:3]}")
            if signed and x.exact and is_float:
                assert (np.signbit(wanted) == np.signbit(got))[wanted == 0].all(), f"{name}: a zero changed its sign"

    def _is_noise(self, feeds, position, wanted, got):
        """Whether rounding explains a difference: it is tiny beside the inputs, or nudging those moves it as much."""
        rng = np.random.default_rng(0)

        def nudged(x):
            return np.asarray(x * (1 + 1e-6 * rng.standard_normal(x.shape)), x.dtype) if x.dtype.kind == "f" else x

        moved = [self.original({key: nudged(x) for key, x in feeds.items()})[position] for _ in range(8)]
        with np.errstate(all="ignore"):
            spread = np.nan_to_num(np.abs(np.array(moved, np.float64) - wanted), posinf=np.inf).max(0)
            room = 2e-5 + 4 * np.maximum(spread, np.median(spread))
            return (referees.is_close(got, wanted, TOLERANCE) | (np.abs(got - wanted) <= room)).all()


def _checkers_objection(message):
    try:
        if isinstance(message, onnx.ModelProto):
            onnx.checker.check_model(message, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return str(error)
    return None


def _undefined_in_corners(message):
    nodes = gir.load(message).nodes()
    return [node for node in nodes if isinstance(node.op, _UNDEFINED_IN_CORNERS) or node.op_type == "GlobalMaxPool"]


def _is_moderate(x):
    return (np.abs(x, dtype=float) < 1e30).all()


def _answers(runner, feeds):
    try:
        return runner(feeds)
    except Exception:
        return None


def check_meaning(judge, options, tally):
    """Inferred types and gir's own evaluators agree with the runtime."""
    model = gir.load(judge.case.message)
    for _, answers in judge.samples + judge.corners:
        for name, array in zip(judge.names, answers, strict=True):
            kind = model.graph.value(name).type
            assert not kind.contradicts(gir.Tensor.of(array).type), f"{name} is inferred as {kind}, not {array.shape}"
    if judge.case.finite and not judge.case.is_extreme:
        feeds, wanted = judge.samples[0]
        try:
            results = run(model, feeds, judge.names)
        except gir.GirError as error:
            tally.refused[f"run: {str(error).rpartition(': ')[2]}"] += 1
        else:
            judge.compare(feeds, wanted, list(results.values()))


def _optimized(message, options, tally, trace=None):
    try:
        report = gir.optimize(model := gir.load(message), trace=trace, **options)
    except Unsupported as refusal:
        assert "opset" in options
        tally.refused.update({f"--opset: {node.op_type}" for node in refusal.nodes})
        return None, None
    tally.fired.update(report.trace.fired)
    return (None, None) if any("has no kernel" in note for note in report.notes) else (model, report)


def check_optimize(judge, options, tally):
    message = judge.case.message
    if model := judge.optimized(options, tally):
        if "opset" in options:  # The kernels of two opsets differ on a window that is larger than the data.
            pools = [node for node in _undefined_in_corners(message) if isinstance(node.op, ops.AveragePool)]
            judge = judge.without_corners(pools) if pools else judge
        signed = not options.get("fast_math") and referees.settles_zeros(message)
        asked_for = "Attention" in model.operator_counts() or options.get("fast_math")
        judge.check(gir.to_message(model), tally, signed, may_refuse_nothing=asked_for)


def check_idempotence(judge, options, tally):
    if model := judge.optimized(options, tally):
        again = _optimized(gir.to_bytes(model), options, tally, gir.Trace(detailed=True))[1].trace.rewrites
        assert not again, f"optimizing again fires {again[0].rule} on {again[0].matched}"


def _converted(model, format, options, tally):
    try:
        result = gir.convert(model, format, trace=(trace := gir.Trace()), **options)
    except Unsupported as refusal:
        tally.refused.update({f"{model.dialect.name} to {format}: {node.op_type}" for node in refusal.nodes})
        return None
    tally.fired.update(trace.fired)
    return result


def _between_runtimes(judge):
    """The judge, on only those samples for which another runtime owes the same answers."""
    message = judge.case.message
    if judge.case.is_extreme:  # TensorFlow takes denormal numbers for 0, and ONNX Runtime does not.
        return judge.only([])
    if undefined := _undefined_in_corners(message):
        return judge.without_corners(undefined)
    if any(isinstance(node.op, ops.Conv) for node in gir.load(message).nodes()):
        # A size of 1 may not fill its window.
        empty = [corner for corner in judge.corners if not all(map(np.size, corner[0].values()))]
        return judge.only(judge.samples + empty)
    return judge


def check_convert(judge, options, tally):
    message = judge.case.message
    is_onnx = isinstance(message, onnx.ModelProto)
    options = {name: value for name, value in options.items() if name != "opset"}
    if not is_onnx and (lot := zlib.crc32(message.SerializeToString(deterministic=True)) % 16) < 4:
        options["opset"] = 9 + lot
    if model := _converted(gir.load(message), "graphdef" if is_onnx else "onnx", options, tally):
        _between_runtimes(judge).check(gir.to_message(model), tally, may_refuse_nothing=True)


def check_tflite(judge, options, tally):
    """To TFLite; and from that file, optimized again, on to ONNX."""
    message, judge = judge.case.message, _between_runtimes(judge)
    options = {name: value for name, value in options.items() if name != "opset"}
    if not (model := _converted(gir.load(message), "tflite", options, tally)):
        return
    content = gir.to_bytes(model)
    judge.check_on_litert(content, tally)
    assert gir.to_bytes(gir.load(content)) == content, "opening and saving changes the file"
    gir.optimize(again := gir.load(content))
    if (optimized := gir.to_bytes(again)) != content:
        judge.check_on_litert(optimized, tally, "optimized again, ")
    if back := _converted(gir.load(optimized), "onnx", {}, tally):
        judge.check_by_position(gir.to_message(back), tally)


CHECKS = {
    "meaning": check_meaning,
    "optimize": check_optimize,
    "convert": check_convert,
    "again": check_idempotence,
    "tflite": check_tflite,
}


def trial(format, seed, tally=None, checks=CHECKS, **part):
    """The first failure on this seed's graph, or on a `part` of it, if there is one."""
    case = generate(format, seed, **part)
    judge = Judge(case)
    for name in checks:
        try:
            CHECKS[name](judge, options_for(case, format, seed), tally or Tally(Counter(), Counter()))
        except AssertionError as error:
            return Failure(name, str(error) or traceback.format_exc(-2))
        except Exception as error:
            is_girs = type(error).__module__.startswith(("builtins", "gir"))
            return Failure(name, traceback.format_exc(-3) if is_girs else " ".join(str(error).split())[-400:])
    return None


def shrink(format, seed, check):
    """As few of the steps and outputs as still fail that check."""

    def fails(**part):
        return trial(format, seed, checks=[check], **part) is not None

    steps = next(([step] for step in STEPS if fails(steps=[step])), list(STEPS))
    for step in reversed(steps):
        if fails(steps=(fewer := [other for other in steps if other != step])):
            steps = fewer
    return {"steps": steps, "only": next((only for only in range(8) if fails(steps=steps, only=only)), None)}


def blame(case, options, check):
    """The rewrite at fault, if the answers changed."""
    other = "graphdef" if isinstance(case.message, onnx.ModelProto) else "onnx"
    options = {name: value for name, value in options.items() if name != "opset" or check != "tflite"}

    def job(model, trace):
        if check in ("convert", "tflite"):
            return gir.convert(model, other if check == "convert" else check, trace=trace, **options)
        return gir.optimize(model, trace=trace, **options)

    try:
        run_verified(gir.load(case.message), job, outputs=list(case.outputs), data=case.feeds)
    except AnswersChanged as error:
        return str(error.culprit)
    except Exception:
        pass
    return ""
