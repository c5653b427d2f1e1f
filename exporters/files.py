"""Writing files and folders so that, whatever happens, the old one or the new one is whole."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from gir import storage
from gir.errors import GirError
from gir.storage import Deferred, File, Piece, Span

_BLOCK = 8 << 20
_BYTES_PER_WORKER = 4 << 20
_MAX_WORKERS = 4  # Each may hold one computed weight in memory.


def write_files(files: Mapping[Path, Piece]) -> None:
    """Write them all under temporary names, then rename them in order."""
    with contextlib.ExitStack() as stack:
        real = {Path(os.path.realpath(path)) if path.is_symlink() else path: piece for path, piece in files.items()}
        staged = {path: stack.enter_context(_staging(path)) for path in real}
        for path, piece in real.items():
            _write(staged[path], piece)
        for path, temporary in staged.items():
            if path.is_file():
                shutil.copymode(path, temporary)
            os.replace(temporary, path)


def write_folder(path: Path, files: Mapping[str, Piece], folders: Iterable[str], markers: Iterable[str]) -> None:
    """Write a folder. One that exists is replaced only if it is empty or holds one of the `markers`."""
    path = Path(os.path.realpath(path))
    if path.exists() and not (path.is_dir() and (not os.listdir(path) or any((path / m).is_file() for m in markers))):
        raise GirError(f"{path} exists and is not a SavedModel; choose another name")
    with _staging(path) as temporary:
        for folder in ("", *folders, *(os.path.dirname(name) for name in files)):
            (temporary / folder).mkdir(parents=True, exist_ok=True)
        for name, piece in files.items():
            _write(temporary / name, piece)
        if not path.exists():
            os.rename(temporary, path)
        else:
            _exchange(temporary, path)


def _exchange(new: Path, old: Path) -> None:
    """Swap two folders: in one step on Linux, in quick renames elsewhere."""
    import ctypes

    at_working_directory, exchange = -100, 2
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if rename and rename(at_working_directory, bytes(new), at_working_directory, bytes(old), exchange) == 0:
        return
    aside = new.with_name(new.name + ".old")
    os.rename(old, aside)
    try:
        os.rename(new, old)
    except BaseException:
        os.rename(aside, old)
        raise
    os.rename(aside, new)


@contextlib.contextmanager
def _staging(path: Path) -> Iterator[Path]:
    temporary = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
    except OSError as error:
        raise GirError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if temporary.is_dir():
            shutil.rmtree(temporary, ignore_errors=True)
        elif os.path.lexists(temporary):
            temporary.unlink()


def _write(path: Path, piece: Piece) -> None:
    """Every part's place is known beforehand, so several threads can compute and copy weights at once."""
    jobs: list[tuple[int, bytes | Span | Deferred]] = []
    offset = 0
    for leaf in storage.leaves(piece):
        jobs.append((offset, leaf))
        offset += len(leaf)
    with open(path, "xb") as created:
        if offset > _BLOCK and hasattr(os, "posix_fallocate"):
            with contextlib.suppress(OSError):  # It only makes the writes cheaper; a full disk shows in them too.
                os.posix_fallocate(created.fileno(), 0, offset)
    pending = iter(jobs)
    failures: list[BaseException] = []

    def work() -> None:
        try:
            with open(path, "r+b") as output:
                for start, leaf in pending:
                    if failures:
                        break
                    _write_leaf(output, start, leaf)
        except BaseException as error:
            failures.append(error)

    count = min(os.cpu_count() or 1, _MAX_WORKERS, offset // _BYTES_PER_WORKER)
    helpers = [threading.Thread(target=work, daemon=True) for _ in range(count - 1)]
    for helper in helpers:
        helper.start()
    work()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
    for source in {leaf.source for _, leaf in jobs if isinstance(leaf, Span) and isinstance(leaf.source, File)}:
        source.check_unchanged()


def _write_leaf(output: BinaryIO, offset: int, leaf: bytes | Span | Deferred) -> None:
    if not isinstance(leaf, Span):
        output.seek(offset)
        output.write(storage.view(leaf))
        return
    done = 0
    if isinstance(leaf.source, File) and hasattr(os, "copy_file_range"):
        with contextlib.suppress(OSError):  # Not every pair of file systems can; a real fault will recur below.
            while done < len(leaf) and (
                copied := os.copy_file_range(
                    leaf.source.descriptor, output.fileno(), len(leaf) - done, leaf.start + done, offset + done
                )
            ):
                done += copied
    output.seek(offset + done)
    for start in range(done, len(leaf), _BLOCK):
        output.write(leaf.slice(start, min(start + _BLOCK, len(leaf))).view())
