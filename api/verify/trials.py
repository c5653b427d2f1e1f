"""The inputs that a model accepts, with its answers to them."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gir.analysis.answers import is_informative
from gir.api.verify import resizing, samples
from gir.api.verify.fitting import Fitter
from gir.api.verify.pairing import Invocation, Pair
from gir.api.verify.resizing import RowByRow
from gir.api.verify.runtimes import Runtime, Session, runtime_for
from gir.api.verify.samples import Data, Sample
from gir.api.verify.worker import PATIENCE, RunError
from gir.dtypes import DType
from gir.ir.model import Model
from gir.ir.node import Value
from gir.ops.sources import Input
from gir.text import listed

Outcome: TypeAlias = list[Any] | RunError  # A run's answers, or why there are none.

SIZES_TO_RUN = 2  # At how many other sizes a model must run, for a size to count as free.
_CORNER_SECONDS = 60  # A loop that waits for something from an empty input may never end.
_MAX_UNINFORMATIVE = 12


class Purpose(enum.Enum):
    ORDINARY = "the user's, or made up"
    RESIZED = "at a corner, or at a size that was set free"
    EMPTY = "with a size of 0, or with a window that is larger than its data"
    BEYOND = "at a size that was set free, and that the first model cannot run at"


class Trial(NamedTuple):
    call: int
    sample: Sample
    answers: list[Any] | None  # None if they cannot be told.
    purpose: Purpose = Purpose.ORDINARY

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.sample.items()}

    def __str__(self) -> str:
        return listed([f"{name}[{','.join(map(str, shape))}]" for name, shape in self.shapes.items()], quote=False)


class Sampling(NamedTuple):
    data: Sequence[Data]
    samples: int
    seed: int
    shapes: Mapping[Value, Sequence[int | str]]  # What the user asked for, by the first model's inputs.


class Contestant(contextlib.ExitStack):
    """One of the two models, ready for all of its side of the calls."""

    def __init__(
        self,
        model: Model,
        calls: Sequence[Invocation],
        side: int,
        interpret: bool,
        seed: int = 0,
        written: bool = False,
        runtime: Runtime | None = None,
    ) -> None:
        """`runtime` is what answers for the model, if its own does not."""
        super().__init__()
        self.model, self.calls, self._side = model, calls, side
        self.batches: dict[int, list[RowByRow]] = {}  # By call, those that it must take in pieces.
        self.inputs = [  # For each call, which of a sample's arrays goes to each.
            {value: name for name, value in ports(call.inputs, side).items()} | (call.repeats if side else {})
            for call in calls
        ]
        self.outputs = [list(ports(call.outputs, side).values()) for call in calls]
        fed = dict.fromkeys(value for each in (*self.inputs, *(c.constants[side] for c in calls)) for value in each)
        fetched = dict.fromkeys(value for outputs in self.outputs for value in outputs)
        self.runtime = self.enter_context(runtime or runtime_for(model, interpret)(model, fed, fetched, seed, written))

    def attempt(self, session: Session, call: int, sample: Sample, seconds: float = PATIENCE) -> Outcome:
        whole: Callable[[Sample], list[Any]] = partial(self._run, session, call, seconds)
        for batch in self.batches.get(call, ()):
            whole = partial(batch.answers, whole)
        try:
            return whole(sample)
        except RunError as error:
            return error

    def _run(self, session: Session, call: int, seconds: float, sample: Sample) -> list[Any]:
        asked = self.calls[call]
        feeds = {value: tensor.numpy() for value, tensor in asked.constants[self._side].items()}
        retyped = {name: asked.input_types[first] for name, first, _ in asked.inputs if first in asked.input_types}
        for value, name in self.inputs[call].items():
            if name in sample:  # Where the type has changed, both models get what both types can hold.
                array = sample[name]
                feeds[value] = _cast(_cast(array, retyped[name]), value.dtype) if name in retyped else array
        answers = session.run(feeds, self.outputs[call], seconds)
        types = (asked.output_types.get(pair.first) for pair in asked.outputs)
        return [_cast(answer, dtype) if dtype else answer for answer, dtype in zip(answers, types, strict=False)]

    def replay(self, trials: Sequence[Trial], optimized: bool = False) -> list[Outcome]:
        """The outcome of each trial in turn, in a fresh session, so that state builds up alike."""
        try:
            with self.runtime.session(optimized) as session:
                return [self.attempt(session, trial.call, trial.sample) for trial in trials]
        except RunError as error:
            return [error for _ in trials]


def _cast(array: Any, dtype: DType) -> Any:
    with np.errstate(all="ignore"):
        return np.asarray(array).astype(dtype.numpy)


def ports(pairs: Iterable[Pair], side: int) -> dict[str, Value]:
    return {name: value for name, *values in pairs if (value := values[side]) is not None}


def find_trials(first: Contestant, sampling: Sampling) -> list[Trial]:
    """Trials for every call. Those that a second model may refuse come last, where they disturb no state."""
    first.batches = {index: RowByRow.all_for(call, sampling.shapes) for index, call in enumerate(first.calls)}
    with first.runtime.session() as session:
        search = _Search(first, session, sampling)
        starts = [search.ordinary(call) for call in range(len(first.calls))]
        for start in starts:
            search.freed(start)
        for start in () if sampling.data else starts:
            search.corners(start)
    trials = sorted(search.trials, key=lambda trial: list(Purpose).index(trial.purpose))
    in_order = all(found is kept for found, kept in zip(search.trials, trials, strict=True))
    if (search.refused or not in_order) and not all(n.pure or isinstance(n.op, Input) for n in first.model.nodes()):
        # The second model will make only these runs, and must have been through the same before each.
        own = [trial for trial in trials if trial.purpose is not Purpose.BEYOND]
        again = list(zip(own, first.replay(own), strict=True))
        for trial, outcome in again:
            if isinstance(outcome, RunError) and trial.purpose is Purpose.ORDINARY:
                raise outcome
        trials[: len(own)] = [t._replace(answers=outcome) for t, outcome in again if not isinstance(outcome, RunError)]
    return trials


class _Search:
    def __init__(self, first: Contestant, session: Session, sampling: Sampling) -> None:
        self._first, self._session, self._sampling = first, session, sampling
        self.trials: list[Trial] = []
        self.refused = False
        self._fitter = Fitter(first.model, first.outputs)
        fed = [value for inputs in first.inputs for value in inputs]
        self._shapes = {} if sampling.data else session.required_shapes(fed)
        self._shapes |= sampling.shapes

    def _try(self, call: int, sample: Sample, purpose: Purpose, seconds: float = PATIENCE) -> Trial | RunError:
        outcome = self._first.attempt(self._session, call, sample, seconds)
        if isinstance(outcome, RunError):
            self.refused = True
            return outcome
        self.trials.append(Trial(call, sample, outcome, purpose))
        return self.trials[-1]

    def ordinary(self, call: int) -> Trial:
        """Add the user's samples or made-up ones, and return one to start others from."""
        inputs, (data, count, seed, _) = self._first.calls[call].inputs, self._sampling
        start = len(self.trials)
        for given in data:
            if isinstance(refusal := self._try(call, samples.read_sample(given, inputs), Purpose.ORDINARY), RunError):
                raise refusal
        informative: list[Trial] = []
        refusals: list[RunError] = []
        for turn in () if data else range(count):
            for sample in samples.candidates(inputs, self._shapes, seed + turn, partial(self._fitter.fit, call=call)):
                sample = samples.quieter(sample) if len(informative) % 3 == 2 else sample
                if isinstance(trial := self._try(call, sample, Purpose.ORDINARY), RunError):
                    refusals.append(trial)
                elif all(map(is_informative, trial.answers or ())):
                    informative.append(trial)
                if len(informative) == count or len(self.trials) - start == _MAX_UNINFORMATIVE + count:
                    return (informative or self.trials[start:])[0]
            if len(self.trials) == start:
                raise RunError(f"{refusals[0]}\nIf the made-up inputs are at fault, use --input-shape or --data")
        return (informative or self.trials[start:])[0]

    def corners(self, start: Trial) -> None:
        inputs = [pair for pair in self._first.calls[start.call].inputs if not pair.first.node.operands]
        declared = samples.declared_shapes(inputs, self._shapes)
        fitting = partial(self._fitter.fit, call=start.call)
        fit = samples.fit_at(fitting, inputs, declared.values(), (start.sample[name].ndim for name in declared))
        for sample in resizing.corners(start.sample, dict(zip(declared, fit.shapes, strict=True))):
            is_whole = all(array.size for array in sample.values()) and fit.suits([sample[n].shape for n in declared])
            self._try(start.call, sample, Purpose.RESIZED if is_whole else Purpose.EMPTY, _CORNER_SECONDS)

    def freed(self, start: Trial) -> None:
        """Vary the sizes that were set free, until the first model has run at enough of them, if it can."""
        freed = resizing.freed_sizes(self._first.calls[start.call].inputs, self._sampling.shapes)
        tried = [start.shapes]
        ran: list[Sample] = []
        for turn in range(len(freed[0].others()) if freed else 0):
            for sample in resizing.variations(start.sample, freed, turn):
                beyond = Trial(start.call, sample, None, Purpose.BEYOND)
                if beyond.shapes not in tried and any(len(size.seen_in(ran)) < SIZES_TO_RUN for size in freed):
                    tried.append(beyond.shapes)
                    if isinstance(self._try(start.call, sample, Purpose.RESIZED), Trial):
                        ran.append(sample)
                    else:
                        self.trials.append(beyond)
