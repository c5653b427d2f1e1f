"""Inputs to try a model on: the user's own, or seeded ones that fit its sizes and keep its indices in range."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gir import dtypes
from gir.api.arrays import read_arrays
from gir.api.verify.fitting import Fit, Fitter
from gir.api.verify.pairing import Pair, key_for
from gir.errors import GirError, did_you_mean
from gir.io.files import PathLike
from gir.ir.node import Node, Value
from gir.ir.tensor import Array, Tensor
from gir.ir.traversal import reach
from gir.ir.types import Kind, Shape, given_size, unknown_shape
from gir.ops.elementwise import Cast, Where
from gir.ops.indexing import Gather
from gir.ops.movement import Movement
from gir.ops.sources import has_default
from gir.sizes import Dim, Size, symbol

Sample: TypeAlias = dict[str, Array]  # By the name of the `Pair`.
Fitting: TypeAlias = Callable[[Sequence[Value], Sequence[Shape]], Fit]  # A `Fitter`'s, for one call.
Data: TypeAlias = PathLike | Mapping[str, Any]

_MAX_FREE_ELEMENTS = 1 << 22  # For all the inputs together.
_MAX_REACH = 200  # How many values to follow from an input, looking for what it indexes.
_QUIET = 0.05
_WORDS = (b"a", b"the", b"graph", b"Hello world", b"1", b"2.5")


class _Sizes(NamedTuple):
    """How to choose free sizes."""

    batch: int  # For a first axis.
    others: int
    per_axis: int = 0  # Steps that keep sizes apart, since a wrong rewrite often takes two of them to be equal.
    per_input: int = 0  # Taken by every second and third input, so that many inputs do not make large ones.
    last: int = 0  # For a last axis, if not like the others.
    total: Dim | None = None  # A size that is the sum of the others, as a decoder's mask spans cache and new tokens.


class _Values(NamedTuple):
    """How to choose elements."""

    positive: bool
    low: int  # The range of integers that are not known to be indices.
    high: int


# The most telling first; later ones suit models that refuse those.
_SIZES = (
    *(_Sizes(2, 5, 2, 1), _Sizes(1, 8), _Sizes(3, 12, 4), _Sizes(2, 32), _Sizes(1, 64, 32), _Sizes(1, 224)),
    *(_Sizes(1, 256), _Sizes(2, 64, last=3), _Sizes(3, 3), _Sizes(2, 2), _Sizes(1, 1), _Sizes(1, 720)),
    *(_Sizes(1, 1, last=size) for size in (256, 512, 16000)),  # Windows of sound.
)
_VALUES = (_Values(False, 0, 6), _Values(True, 0, 2), _Values(True, 1, 2))
_RANKS = (2, 4, 1, 3, 0)  # Guesses for an input that does not even declare its rank.


def read_sample(data: Data, inputs: Sequence[Pair]) -> Sample:
    """The arrays of an .npz file or a mapping, whose keys name inputs."""
    where = "the data" if isinstance(data, Mapping) else str(data)
    if not isinstance(data, Mapping):
        data = read_arrays(data)
    sample = {}
    for pair in inputs:
        names = [pair.name, *(value.name for value in (pair.first, pair.second) if value)]
        if (key := key_for(names, data)) is not None:
            try:
                sample[pair.name] = Tensor.of(data[key], pair.first.dtype).numpy()
            except (TypeError, ValueError, OverflowError) as error:
                raise GirError(f"{key!r} in {where} is not a {pair.first.type}: {error}") from None
        elif not has_default(pair.first):
            raise GirError(f"{where} has no array for the input {pair.name!r}{did_you_mean(pair.name, data)}")
    return sample


def candidates(
    inputs: Sequence[Pair], shapes: Mapping[Value, Sequence[int | str]], seed: int, fit: Fitting | None = None
) -> Iterator[Sample]:
    """Seeded samples. Only running the model tells which of them it accepts."""
    rng = np.random.default_rng(seed)
    required = [pair for pair in inputs if not has_default(pair.first)]
    for pair in required:
        if pair.first.type.kind is not Kind.TENSOR or pair.first.dtype is dtypes.unknown:
            raise GirError(f"cannot make up a {pair.first.type} for the input {pair.name!r}")
    declared = list(declared_shapes(required, shapes).values())
    limits = [min(_index_limit(pair.first), _index_limit(pair.second)) for pair in required]
    switches = {pair.name: cases for pair in required if (cases := _cases(pair.first))}
    choices = [*_SIZES]
    choices += [_Sizes(*row, total=dim) for dim in _lengths(declared) for row in ((2, 3, 2), (1, 1, 5), (3, 2, 1))]
    for size in _nearby_sizes(required):
        choices += [_Sizes(2, 8, last=size), _Sizes(1, 256, last=size), _Sizes(size, size)]
    fit = fit or (Fitter(required[0].first.node.graph.model).fit if required else lambda _, shapes: Fit(shapes))
    fits = [fit_at(fit, required, declared, [rank] * len(required)) for rank in (_RANKS if None in declared else [0])]
    chosen = ((fitted, _choose(fitted.shapes, sizes)) for fitted in fits for sizes in choices)
    suits = {option: fitted.suits(option) for fitted, option in chosen if option is not None}
    options = [option for option in suits if suits[option]] or list(suits)
    count = 0
    for values in _VALUES:
        for option in options * (3 if len(options) == 1 else 1):
            rows = zip(required, option, limits, strict=True)
            sample = {pair.name: _fill(rng, pair, shape, limit, values) for pair, shape, limit in rows}
            count += 1
            sample |= {name: cases[count // 2 % len(cases)] for name, cases in switches.items() if count % 2}
            yield sample | (_overrides(rng, inputs) if count % 3 == 2 else {})


def quieter(sample: Sample) -> Sample:
    """Loud noise may saturate a model for sound, so that nothing in its first layers shows. Masks stay as they are."""
    noise = {name: x for name, x in sample.items() if x.dtype.kind == "f" and (x != np.round(x)).any()}
    return sample | {name: np.asarray(x * _QUIET, x.dtype) for name, x in noise.items()}


def _overrides(rng: np.random.Generator, inputs: Sequence[Pair]) -> Sample:
    """Values near the defaults, for those inputs that both models let their caller override."""
    sample = {}
    for name, first, second in inputs:
        default = first.node.operands[0].tensor if has_default(first) and second else None
        if default is not None and default.dtype.is_float:
            sample[name] = np.asarray(default.numpy() * rng.uniform(0.5, 1.0, default.shape), default.dtype.numpy)
    return sample


def declared_shapes(inputs: Sequence[Pair], shapes: Mapping[Value, Sequence[int | str]]) -> dict[str, Shape | None]:
    """The most that the user and the two models say of each input's shape."""
    return {pair.name: _shape(pair, shapes.get(pair.first)) for pair in inputs}


def _shape(pair: Pair, given: Sequence[int | str] | None) -> Shape | None:
    fixed = None if given is None else tuple(map(given_size, given))
    shapes = (fixed, pair.first.shape, pair.second and pair.second.shape)
    known = [tuple(map(_by_name, shape)) for shape in shapes if isinstance(shape, tuple)]
    if not known:
        return None
    by_axis = zip(*(shape for shape in known if len(shape) == len(known[0])), strict=True)
    return tuple(min(dims, key=lambda dim: (not isinstance(dim, int), not getattr(dim, "name", 1))) for dims in by_axis)


def _by_name(dim: Dim) -> Dim:
    """Sizes that a file names alike need not be equal, but are meant to be."""
    return symbol(dim.name) if isinstance(dim, Size) and dim.name else dim


def fit_at(fit: Fitting, inputs: Sequence[Pair], declared: Iterable[Shape | None], ranks: Iterable[int]) -> Fit:
    """What the first model's layers need, if inputs that declare no rank have these."""
    shapes = [unknown_shape(rank) if shape is None else shape for shape, rank in zip(declared, ranks, strict=True)]
    return fit([pair.first for pair in inputs], shapes)


def _choose(ranked: Sequence[Shape], sizes: _Sizes) -> tuple[tuple[int, ...], ...] | None:
    """Concrete shapes in which each symbol has one size, unless they would be too large."""
    chosen: dict[Dim, int] = {}
    for position, shape in enumerate(ranked):
        for axis, dim in enumerate(shape):
            size = sizes.others + (axis - 1) * sizes.per_axis if axis else sizes.batch
            size = sizes.last if sizes.last and axis == len(shape) - 1 else size + position % 3 * sizes.per_input
            chosen.setdefault(dim, dim if isinstance(dim, int) else size)
    if sizes.total is not None:
        chosen[sizes.total] = sum({chosen[dim] for dim in _lengths(ranked, None) if dim != sizes.total}) or 1
    if sum(math.prod(chosen[d] for d in shape if not isinstance(d, int)) for shape in ranked) > _MAX_FREE_ELEMENTS:
        return None
    return tuple(tuple(chosen[dim] for dim in shape) for shape in ranked)


def _lengths(shapes: Sequence[Shape | None], limit: int | None = 4) -> Sequence[Dim]:
    """The free sizes other than the batch, those of inputs of low rank (such as masks) first."""
    dims = (dim for shape in sorted(filter(None, shapes), key=len) for dim in shape[1:] if not isinstance(dim, int))
    return list(dict.fromkeys(dims))[:limit]


def _nearby_sizes(inputs: Sequence[Pair]) -> list[int]:
    """The fixed sizes that are nearest the inputs, such as weights', one of which a free size may have to equal."""
    starts = (value.node for pair in inputs for value in (pair.first, pair.second) if value)
    nodes = islice(reach(starts, _first_readers), _MAX_REACH)
    shapes = (value.shape for node in nodes for value in node.inputs[:_MAX_REACH] if value and value.dtype.is_float)
    fixed = (size for shape in shapes for size in shape or () if isinstance(size, int) and size > 1)
    return list(dict.fromkeys(fixed))[:8]


def _first_readers(node: Node) -> Iterator[Node]:
    """Not all, since every signature may share one input."""
    uses = islice((use for value in node.outputs for use in value.uses), _MAX_REACH)
    return filter(None, (node.graph.holder(reader) for reader, _ in uses))


def _cases(value: Value) -> list[Array]:
    """The constants that one integer, such as a sampling rate, is compared with. Chance would not find that branch."""
    if value.shape != () or not value.dtype.is_integer:
        return []
    tests = (node for copy in _copies(value) for node in copy.consumers if node.op.name in ("Equal", "NotEqual"))
    others = (x.tensor for node in tests for x in node.operands)
    return [np.asarray(t.numpy().reshape(()), value.dtype.numpy) for t in others if t is not None and t.size == 1]


def _index_limit(source: Value | None) -> float:
    """The size of the smallest table that the input's elements index."""
    limit = math.inf
    for value in _copies(source) if source and source.dtype.is_integer else ():
        for reader in value.consumers:
            op, operands = reader.op, reader.operands
            if isinstance(op, Gather) and operands[1] is value and operands[0].shape:
                size = operands[0].shape[op.axis]
                limit = min(limit, size) if isinstance(size, int) else limit
    return limit


def _copies(source: Value) -> list[Value]:
    """The nearby values that its elements are carried to."""

    def step(value: Value) -> Iterator[Value]:
        for node in value.consumers:
            is_index = isinstance(node.op, Gather) and value is not node.operands[0]
            if isinstance(node.op, Movement | Cast | Where) and not is_index:
                yield from node.outputs

    return list(islice(reach([source], step), _MAX_REACH))


def _fill(rng: np.random.Generator, pair: Pair, shape: tuple[int, ...], limit: float, values: _Values) -> Array:
    dtype = pair.first.dtype
    elements: Any
    if dtype is dtypes.string:
        elements = np.array(_WORDS, object)[rng.integers(len(_WORDS), size=shape)]
    elif dtype is dtypes.bool_ or "mask" in pair.name.lower():
        elements = np.asarray(rng.random(shape) < (0.75 if shape else 0.5))
        if shape:
            elements[..., :1] = True  # A row with nothing to attend to gives noise.
    elif dtype.is_float or dtype.is_complex:
        elements = rng.uniform(0.05, 1.0, shape) if values.positive else rng.standard_normal(shape)
        elements = elements + 1j * rng.standard_normal(shape) if dtype.is_complex else elements
    elif limit < math.inf:
        elements = rng.integers(max(1, min(int(limit), 2 ** (dtype.bits - 1))), size=shape)
    else:
        is_pixels = dtype is dtypes.uint8 and not values.positive
        elements = rng.integers(values.low, 256 if is_pixels else values.high, shape)
    return np.asarray(elements, dtype.numpy)
