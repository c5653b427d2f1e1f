"""Fourier transforms."""

from __future__ import annotations

from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.errors import require
from gir.ir.node import Value
from gir.ops.signal import Fourier, ShortTimeFourier
from gir.rewrite.builder import Builder


@onnx.views("DFT")
def _dft(n: Reading) -> View:
    require(n.get(2) is None or n[2].tensor is not None, "its axis is not constant")
    axis = n["axis"] if n.opset < 20 else n[2].item() if n.get(2) else -2
    return Fourier(axis, bool(n["inverse"]), bool(n["onesided"])), n[0], n.get(1)


onnx.maps(ShortTimeFourier, "STFT", onesided="onesided")


@onnx.emits(Fourier)
def _emit_dft(b: Builder, op: Fourier, x: Value, length: Value | None = None) -> Value:
    require(b.opset >= 17, "at this length it needs the DFT of opset 17")
    attrs = {"inverse": op.inverse, "onesided": op.onesided}
    if b.opset < 20:
        return b.native("DFT", x, length, axis=op.axis, **attrs)
    return b.native("DFT", x, length, b.constant(op.axis), **attrs)
