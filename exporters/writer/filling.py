"""Filling one file. Weights are copied, or computed, on several threads."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from gir.io import files, storage
from gir.io.storage import Buffer, Deferred, File, Piece, Span

Leaf: TypeAlias = bytes | Span | Deferred

_BLOCK = 1 << 20  # It stays in the processor's cache between being read and being written.
_PAGE = 4096
_BYTES_PER_WORKER = 4 << 20
_MAX_WORKERS = 4  # Each may hold one computed weight in memory.


def fill(path: Path, piece: Piece) -> None:
    """Write into an empty file. Every part's place is known beforehand, so the parts need not wait for each other."""
    leaves = [part for leaf in storage.leaves(piece) for part in _parts(leaf, _BYTES_PER_WORKER)]
    *starts, size = itertools.accumulate(map(len, leaves), initial=0)
    if size > _BYTES_PER_WORKER and hasattr(os, "posix_fallocate"):
        # It only makes the writes cheaper; a full disk shows in them too.
        with open(path, "r+b") as empty, contextlib.suppress(OSError):
            os.posix_fallocate(empty.fileno(), 0, size)
    pending = iter(list(zip(starts, leaves, strict=True)))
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

    helpers = []
    with contextlib.suppress(RuntimeError):  # With no memory for another thread, this one does it all.
        for _ in range(min(os.cpu_count() or 1, _MAX_WORKERS, size // _BYTES_PER_WORKER) - 1):
            (helper := threading.Thread(target=work, daemon=True)).start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
    for source in {leaf.source for leaf in leaves if isinstance(leaf, Span) and isinstance(leaf.source, File)}:
        source.check_unchanged()


def stream(path: Path, piece: Piece) -> None:
    """Write to a pipe or a device, in order."""
    # Standard output may be a socket, which has no name to open, or a file that the shell goes on writing.
    with open(os.dup(files.STANDARD_OUTPUT) if files.is_standard_output(path) else path, "wb") as output:
        for leaf in storage.leaves(piece):
            output.writelines(_blocks(leaf))


def _write_leaf(output: BinaryIO, offset: int, leaf: Leaf) -> None:
    done = 0
    if isinstance(leaf, Span) and offset % _PAGE == leaf.start % _PAGE == 0:
        done = _copy_pages(leaf, output, offset)
        leaf = leaf.slice(done, len(leaf))
    output.seek(offset + done)
    output.writelines(_blocks(leaf))


def _copy_pages(span: Span, output: BinaryIO, offset: int) -> int:
    """Let the kernel copy what it can, since it may share whole pages. With others it is slower than we are."""
    done = 0
    if isinstance(span.source, File) and hasattr(os, "copy_file_range"):
        # Not every pair of file systems can; a real fault will recur when the rest is written.
        with span.source.opened() as source, contextlib.suppress(OSError):
            while done < len(span):
                copied = os.copy_file_range(source, output.fileno(), len(span) - done, span.start + done, offset + done)
                if not copied:
                    break
                done += copied
    return done


def _blocks(leaf: Leaf) -> Iterator[Buffer]:
    return map(storage.read if isinstance(leaf, Span) else storage.view, _parts(leaf, _BLOCK))


def _parts(leaf: Leaf, size: int) -> list[Leaf]:
    """A range, cut into parts of this size. Anything else stays whole."""
    if not isinstance(leaf, Span):
        return [leaf]
    return [leaf.slice(start, min(start + size, len(leaf))) for start in range(0, len(leaf), size)]
