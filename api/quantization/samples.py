"""The samples to quantize by. They stay on disk, and are read again for each pass."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import islice, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gir.api.arrays import read_arrays
from gir.api.conversion.interface import interface_of
from gir.api.run import checked_feed
from gir.api.verify.pairing import Pair, key_for
from gir.api.verify.samples import candidates
from gir.errors import GirError, did_you_mean
from gir.io.files import PathLike, as_path
from gir.ir.model import Model
from gir.ir.node import Value
from gir.ir.tensor import Array
from gir.ir.traversal import needed_for
from gir.ops.sources import has_default
from gir.passes.quantize.running import Feeds, Runner, outputs_of
from gir.passes.quantize.spool import Spool

Data: TypeAlias = PathLike | Mapping[str, Any] | Iterable[PathLike | Mapping[str, Any]]

_ENOUGH = 8  # Fewer samples than this are cut along their batch, into about `_PIECES` in all.
_PIECES = 32
_HELD_OUT_EVERY, _MOST_HELD_OUT = 4, 64
_MADE_UP, _MAX_TRIED = 8, 60
_LARGE = 1 << 19  # Elements. One made-up input of more is enough.


class Sample(NamedTuple):
    label: str
    load: Callable[[], Feeds]


def read_samples(data: Data, runner: Runner, renamed: Mapping[str, str]) -> list[Sample]:
    """Each is checked now, so that a bad one is named before any work is done. It has inputs by their old names."""
    old_names, spool, samples = {new: old for old, new in renamed.items()}, Spool(), []
    inputs = {old_names.get(name, name): value for name, value in _inputs(runner.model).items()}
    for count, given in enumerate(_listed(data)):
        if isinstance(given, Mapping):
            feeds = _checked(given, inputs, label := f"sample {count}")
            stored = {name: spool.keep(x) for name, x in feeds.items()}
            samples.append(Sample(label, partial(_unspooled, stored)))
        else:
            samples.append(Sample(str(given), partial(_read, given, inputs)))
            samples[-1].load()
    if not samples:
        raise GirError("the data has no samples")
    if len(samples) >= _ENOUGH:
        return samples
    load = lru_cache(1)(lambda sample: sample.load())
    return [piece for sample in samples for piece in _pieces(sample, load, _PIECES // len(samples), runner)]


def made_up_samples(runner: Runner) -> list[Sample]:
    pairs = [Pair(value.name, value, value) for value in _inputs(runner.model).values()]
    samples: list[Sample] = []
    spool, failure = Spool(), GirError("none fits its inputs")
    for feeds in islice(candidates(pairs, {}, 0), _MAX_TRIED):
        if samples and sum(x.size for x in feeds.values()) > _LARGE:
            continue
        try:
            next(runner.answers([feeds]))
        except GirError as error:
            failure = error
            continue
        stored = {name: spool.keep(x) for name, x in feeds.items()}
        samples.append(Sample("a made-up input", partial(_unspooled, stored)))
        if len(samples) == _MADE_UP:
            break
    if not samples:
        raise GirError(f"the model does not run on made-up inputs ({failure}); give samples with --data")
    return samples


def held_out(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Those to fit to, and those to measure by. They alternate, in case the samples are sorted."""
    step = max(_HELD_OUT_EVERY, math.ceil(len(samples) / _MOST_HELD_OUT))
    return [sample for count, sample in enumerate(samples) if count % step != 1], [*samples[1::step]]


def blame(samples: Sequence[Sample], runner: Runner) -> None:
    """Raise an error that names the first sample on which the model does not run, if there is one."""
    for sample in samples:
        try:
            next(runner.answers([sample.load()]))
        except GirError as error:
            raise GirError(f"{sample.label}: {error}") from None


def _listed(data: Data) -> Iterator[PathLike | Mapping[str, Any]]:
    for item in [data] if isinstance(data, str | os.PathLike | Mapping) or not isinstance(data, Iterable) else data:
        if isinstance(item, Mapping):
            yield item
        elif not isinstance(item, str | os.PathLike):
            raise GirError(f"a sample is a .npz file or a dict of arrays by input name, not {type(item).__name__}")
        elif not (path := as_path(item)).is_dir():
            yield path
        elif files := sorted(file for file in path.iterdir() if file.suffix.lower() == ".npz" and file.name[0] != "."):
            yield from files
        else:
            raise GirError(f"{path} has no .npz files")


def _read(path: PathLike, inputs: Mapping[str, Value]) -> Feeds:
    return _checked(read_arrays(path), inputs, str(path))


def _unspooled(stored: Mapping[str, Callable[[], Array]]) -> Feeds:
    return {name: load() for name, load in stored.items()}


def _checked(given: Mapping[str, Any], inputs: Mapping[str, Value], label: str) -> Feeds:
    feeds = {}
    for name, value in inputs.items():
        if (key := key_for([name, value.name], given)) is None:
            if has_default(value):
                continue
            raise GirError(f"{label} has no array for the input {name!r}{did_you_mean(name, map(str, given))}")
        try:
            feeds[value.name] = x = checked_feed(value, given[key])
        except GirError as error:
            raise GirError(f"{label}: {error}") from None
        if value.dtype.is_float and np.isnan(x).any():
            raise GirError(f"{label}: the input {name!r} holds NaNs")
    return feeds


def _pieces(sample: Sample, load: Callable[[Sample], Feeds], most: int, runner: Runner) -> list[Sample]:
    """A batch as several samples, so that some can be held out, if the model takes those and keeps them apart."""
    model, feeds = runner.model, load(sample)
    batched = [name for name in feeds if _has_free_batch(model.graph.value(name))]
    lengths = {len(feeds[name]) for name in batched}
    if len(lengths) != 1 or (length := lengths.pop()) < 2 or not _keeps_batch(model):
        return [sample]

    def piece(start: int, stop: int) -> Feeds:
        return {name: x[start:stop] if name in batched else x for name, x in load(sample).items()}

    cuts = np.linspace(0, length, min(length, most) + 1).astype(int)
    pieces = [Sample(sample.label, partial(piece, start, stop)) for start, stop in pairwise(cuts)]
    try:
        next(runner.answers([pieces[0].load()]))
    except GirError:
        return [sample]
    return pieces


def _has_free_batch(value: Value) -> bool:
    return len(value.shape or ()) > 1 and not isinstance(value.dims[0], int)


def _keeps_batch(model: Model) -> bool:
    return all(y.shape is None or (y.shape and not isinstance(y.shape[0], int)) for y in outputs_of(model))


def _inputs(model: Model) -> dict[str, Value]:
    """Those that a call must give. A SavedModel has more, for its saver and its objects."""
    inputs, needed = interface_of(model).inputs, needed_for(outputs_of(model))
    return {name: x for name, x in inputs.items() if x.node in needed or model.dialect.names_values}
