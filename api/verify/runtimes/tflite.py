"""Running a model on LiteRT, or on the interpreter that TensorFlow has."""

from __future__ import annotations

import importlib.util
from collections.abc import Collection

from gir.api.verify import litert
from gir.api.verify.runtimes import RealRuntime
from gir.errors import GirError
from gir.exporters.tflite.model import places_of
from gir.io import formats
from gir.ir.model import Model
from gir.ir.node import Value
from gir.ops.sources import Input
from gir.options import Options
from gir.passes.manager.pipeline import Pipeline


class LiteRT(RealRuntime):
    name, package = "LiteRT", "ai_edge_litert"
    engine = litert.Engine

    @classmethod
    def is_installed(cls) -> bool:
        return any(map(importlib.util.find_spec, litert.PACKAGES))

    @staticmethod
    def profiler(*arguments: object) -> None:
        raise GirError("--measure is not for TFLite, since LiteRT's Python interpreter does not time operators")

    def _prepare(self, model: Model, fed: Collection[Value], fetched: Collection[Value]) -> None:
        inputs, outputs = ([*dict.fromkeys(value.name for value in side)] for side in (fed, fetched))
        keyed = (value for signature in model.signatures.values() for value in signature.output_values.values())
        declared = {value.name for value in (*keyed, *(pin.value for pin in model.graph.outputs))}
        # The memory of any other tensor is used again.
        if any(not isinstance(value.op, Input) for value in fed) or not declared.issuperset(outputs):
            Pipeline("extract").use_up(model := model.copy(), Options(inputs, outputs))
        self._file = litert.Loading(str(self._saved(model, formats.named("tflite"))), places_of(model))


RUNTIME = LiteRT
