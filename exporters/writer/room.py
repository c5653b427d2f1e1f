"""Memory for a large output, found on another core while the job runs.

Most of the time of writing goes to filling the system's cache with new pages, above all on a virtual machine. They
belong to a file with no name and no blocks, so a job that writes nothing leaves nothing. Only Linux has such files.
"""

from __future__ import annotations

import contextlib
import os
import stat
import threading
from collections.abc import Iterator
from pathlib import Path

_SMALLEST, _LARGEST = 16 << 20, 1 << 30

_waiting: dict[str, int] = {}  # A descriptor, by its folder.


@contextlib.contextmanager
def expecting(path: Path, like: Path) -> Iterator[None]:
    """Within this, a file of about the size of `like` may be written at `path`."""
    folder = os.path.realpath(path.parent)
    with contextlib.suppress(OSError, RuntimeError):
        if hasattr(os, "O_TMPFILE") and (size := like.stat().st_size) >= _SMALLEST and len(os.sched_getaffinity(0)) > 1:
            _waiting[folder] = descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
            os.ftruncate(descriptor, min(size, _LARGEST))
            threading.Thread(target=_read_through, args=[os.dup(descriptor)], daemon=True).start()
    try:
        yield
    finally:
        if folder in _waiting:
            os.close(_waiting.pop(folder))


def _read_through(descriptor: int) -> None:
    """In one call, since each further one would have to wait for Python's lock."""
    with contextlib.suppress(OSError), open(descriptor, "rb", 0), open(os.devnull, "wb", 0) as nowhere:
        os.sendfile(nowhere.fileno(), descriptor, 0, _LARGEST)


def claim(path: Path, size: int, mode: int) -> bool:
    """Give that file this name, size and at most this mode, if it is there and the size is worth it."""
    if size < _SMALLEST or (descriptor := _waiting.pop(str(path.parent), None)) is None:
        return False
    with open(descriptor, "rb", 0), contextlib.suppress(OSError):
        os.ftruncate(descriptor, size)
        os.fchmod(descriptor, stat.S_IMODE(os.fstat(descriptor).st_mode) & mode)
        # Naming a folder makes Python follow the link. This one is ignored, since the path is absolute.
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)
        return True
    return False
