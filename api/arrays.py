"""Users' arrays, in numpy's files."""

from __future__ import annotations

import contextlib
import io
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gir.api.io import PathLike, as_path
from gir.errors import GirError
from gir.exporters.files import write_files
from gir.tensor import Array


@contextlib.contextmanager
def _reading(path: PathLike, kind: str) -> Iterator[Any]:
    try:
        yield np.load(as_path(path))
    except OSError as error:
        raise GirError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError, AttributeError, zipfile.BadZipFile):
        raise GirError(f"{path} is not a {kind} file of plain arrays") from None


def read_array(path: PathLike) -> Array:
    with _reading(path, ".npy") as array:
        copy: Array = array.copy()
        return copy


def read_arrays(path: PathLike) -> dict[str, Array]:
    with _reading(path, ".npz") as archive:
        return dict(archive.items())


def write_arrays(path: PathLike, arrays: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()
    # np.savez takes names as keywords, so it could not write one called "file".
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, value in arrays.items():
            if not isinstance(value, np.ndarray):
                raise GirError(f"{name!r} is not a tensor, so a .npz file cannot hold it")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, value.astype(bytes) if value.dtype == object else value)
    write_files({as_path(path): buffer.getvalue()})
