"""Saving TFLite models."""

from __future__ import annotations

from gir.api.formats import Saver
from gir.errors import warn
from gir.exporters.tflite.model import encode
from gir.exporters.writer.plan import Output
from gir.io.storage import Piece
from gir.ir.model import Model


class TFLiteSaver(Saver):
    places = (True, False)  # Outside the FlatBuffer, and still in its file.

    def encode(self, model: Model, add_shapes: bool) -> Piece:
        content, notes = encode(model, self.external_data)
        warn(notes)
        return content

    def plan(self, model: Model, output: Output, add_shapes: bool) -> None:
        content, notes = encode(model, self.external_data)
        output.notes += notes
        output.finish(content)


SAVERS = {"TFLite model": TFLiteSaver}
