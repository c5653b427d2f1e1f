"""The numbers of what subgraphs share: operator codes, buffers and functions."""

from __future__ import annotations

from collections.abc import Hashable

from gir.dialects.tflite.format import operators
from gir.dialects.tflite.format.envelope import Numbers
from gir.dialects.tflite.format.operators import Code
from gir.dialects.tflite.format.schema import Table
from gir.dialects.tflite.format.writing import Outside
from gir.io.storage import Piece, Span


class Numbering:
    """With `earlier`, each thing takes the number that it had in that file. Otherwise only what is used has one."""

    def __init__(self, earlier: Numbers | None, outside: bool = False) -> None:
        self.earlier, self.outside = earlier, outside
        self.codes: list[Table] = list(earlier.root.get("operator_codes", ())) if earlier else []
        self.buffers: list[Table] = list(earlier.root.get("buffers", ())) if earlier else [{}]
        self.functions: dict[str, int] = {}
        self._read_codes = list(map(operators.read_code, self.codes))
        self._codes = {code: index for index, code in enumerate(self._read_codes)}
        self._buffers: dict[Hashable, int] = {}

    def operators(self) -> set[Code]:
        return set(self._codes)

    def code(self, code: Code, earlier: int | None = None) -> int:
        if earlier is not None and self._read_codes[earlier] == code:
            return earlier
        if code not in self._codes:
            self._codes[code] = len(self.codes)
            self.codes.append(operators.write_code(code))
        return self._codes[code]

    def buffer(self, data: Piece, earlier: int | None = None, is_weight: bool = True, owner: Hashable = None) -> int:
        """Tensors share one if they hold the same few bytes or the same range of a file, or have the same `owner`."""
        if earlier is not None and self.earlier is not None:
            if data:
                self.buffers[earlier] = _buffer(data, self.earlier.root["buffers"][earlier].get("offset", 0) > 1)
            return earlier
        if not data:
            return 0
        key: Hashable = data if isinstance(data, bytes) else owner or data
        if isinstance(data, Span):
            key = id(data.source), data.start, data.size
        if key not in self._buffers or not is_weight:
            self._buffers[key] = len(self.buffers)
            self.buffers.append(_buffer(data, self.outside and is_weight))
        return self._buffers[key]

    @staticmethod
    def without_blanks(table: Table, earlier: Table | None) -> Table:
        """Without the empty vectors that it did not have."""
        return {key: value for key, value in table.items() if value not in ([], ()) or key in (earlier or ())}


def _buffer(data: Piece, outside: bool) -> Table:
    return {"offset": Outside(data), "size": len(data)} if outside else {"data": data}
