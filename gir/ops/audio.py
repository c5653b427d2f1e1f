"""The audio front end of keyword spotters: spectrograms and mel-frequency cepstral coefficients."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes, sizes
from gir.errors import require
from gir.ir.types import Type, unknown_shape
from gir.ops import fourier, vectors
from gir.ops.array_syntax import count_to, length, traced
from gir.ops.base import Lane, lanes_beside
from gir.ops.decomposed import Decomposed
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

_LEAST_ENERGY = 1e-12


class AudioSpectrogram(Decomposed):
    """From [time, channels] to [channels, frames, bins]: the magnitudes of the spectra of whole frames.

    Each is weighted by a periodic Hann window, and padded to a power of two.
    """

    window: int
    stride: int
    squared: bool = False

    @property
    def length(self) -> int:
        return 1 << (self.window - 1).bit_length()

    def infer(self, x: Value) -> Type:
        time, channels = x.shape or unknown_shape(2)
        frames = sizes.maximum((time - self.window) // self.stride + 1, 0)
        return Type(dtypes.float32, (channels, frames, self.length // 2 + 1))

    def flops(self, result: Value, x: Value) -> Dim:
        return sizes.product(result.dims) * 5 * (self.length.bit_length() - 1)

    def decompose(self, b: Builder, x: Value) -> Any:
        # In float32, the rounding of the loud bins would swamp the quiet ones, whose logarithms come next.
        return self.by_way_of(b, vectors.cast(b, x, dtypes.float64), fourier.spectrum_of_real)

    def by_way_of(self, b: Builder, x: Value, spectrum_of_real: Callable[[Builder, Value, Value], list[Value]]) -> Any:
        samples = traced(b, x).transpose((1, 0))
        count = np.maximum(length(samples, 1) - self.window + self.stride, 0) / self.stride
        frames = samples.take(np.expand_dims(count_to(count) * self.stride, (1,)) + np.arange(self.window), 1)
        weighted = frames * np.hanning(self.window + 1)[:-1]
        real, imaginary = (traced(b, x) for x in spectrum_of_real(b, weighted.value, b.constant(self.length)))
        power = (real * real + imaginary * imaginary).astype(np.float32)
        return (power if self.squared else np.sqrt(power)).value


class Mfcc(Decomposed):
    """From a squared spectrogram and its sample rate: the cosine transform of the logarithms of its mel bands.

    The bands are triangles between two frequencies. If the upper one lies beyond the last bin, the result is zeros.
    """

    lower: float = 20.0
    upper: float = 4000.0
    bands: int = 40
    coefficients: int = 13

    def infer(self, x: Value, rate: Value) -> Type:
        require(not rate.shape, "its sample rate is not a scalar")
        return Type(dtypes.float32, (*(x.shape or unknown_shape(3))[:2], self.coefficients))

    def flops(self, result: Value, x: Value, rate: Value) -> Dim:
        return 5 * sizes.product(x.dims) + 2 * self.bands * sizes.product(result.dims)

    def lanes(self, x: Value, rate: Value) -> list[Lane]:
        return lanes_beside([2], 3)

    def decompose(self, b: Builder, x: Value, rate: Value) -> Any:
        power = traced(b, x)
        bins = count_to(length(power, -1)).astype(np.float64)
        last_bin = (length(power, -1) - 1).astype(np.float64)
        hertz = 0.5 * traced(b, vectors.reshape(b, rate)).astype(np.float64) / last_bin  # Of one bin.
        first, last = np.floor(1.5 + self.lower / hertz), np.floor(self.upper / hertz)
        # On this scale, band k rises from k, peaks at k + 1 and ends at k + 2.
        low, high = (math.log1p(frequency / 700) for frequency in (self.lower, self.upper))
        places = (np.log(bins * hertz / 700 + 1) - low) * ((self.bands + 1) / (high - low))
        places = np.expand_dims(np.where((bins < first) | (bins > last), 0, places), (1,))
        triangles = np.maximum(1 - abs(places.astype(np.float32) - np.arange(1.0, self.bands + 1)), 0)
        energies = np.log(np.maximum(np.sqrt(power) @ triangles, _LEAST_ENERGY))
        angles = np.outer(np.arange(self.bands) + 0.5, np.arange(self.coefficients)) * (np.pi / self.bands)
        result: Any = np.where(last > last_bin, 0, energies @ (np.cos(angles) * math.sqrt(2 / self.bands)))
        return result.value
