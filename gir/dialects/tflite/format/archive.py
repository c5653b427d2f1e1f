"""The zip archive of labels and vocabularies that may follow a model. Its offsets count from the start of the file."""

from __future__ import annotations

import io
import zlib

from gir.errors import GirError
from gir.io import storage
from gir.io.storage import Stored

_END = b"PK\x05\x06"
_MAX_END = (1 << 16) + 22  # The last record may have a comment.


def is_in(tail: Stored) -> bool:
    return _END in bytes(storage.view(tail)[-_MAX_END:])


def moved(tail: Stored, start: int) -> bytes:
    """The same archive, to be written at this place in a file."""
    import zipfile

    result = _Shifted(start)
    try:
        with zipfile.ZipFile(io.BytesIO(storage.read(tail))) as old, zipfile.ZipFile(result, "w") as new:
            new.comment = old.comment
            for member in old.infolist():
                new.writestr(member, old.read(member))
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError, OverflowError) as error:
        raise GirError(f"the zip archive after the model is damaged ({error}); --strip-metadata removes it") from None
    return result.getvalue()


class _Shifted(io.BytesIO):
    def __init__(self, start: int) -> None:
        self._start = start

    def tell(self) -> int:
        return super().tell() + self._start

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        return super().seek(position - self._start * (whence == io.SEEK_SET), whence) + self._start
