"""Writing files under temporary names, and then putting them all in place at once."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from gir.exporters.writer import room, signals
from gir.exporters.writer.filling import fill
from gir.io.storage import Piece

_LOCK_SECONDS = 2


class Staging:
    """Nothing that was there changes before `commit`. `clean_up` must follow, whether or not that was reached."""

    def __init__(self) -> None:
        self._temporary: set[Path] = set()
        self._reserved: set[Path] = set()
        self._made_folders: list[Path] = []
        self._renames: list[tuple[Path, Path]] = []  # Each to a name that is free by then, so it can be undone.
        self._last: tuple[Path, Path] | None = None  # It need never be undone, so its name need not be free.
        self._locked: set[Path] = set()

    def reserve(self, path: Path) -> bool:
        """Claim a free name in one step, with an empty file."""
        self._make_folder(path.parent)
        with signals.uninterrupted(), contextlib.suppress(FileExistsError):
            _create(path, 0o600)
            self._reserved.add(path)
        return path in self._reserved

    def new_folder(self, path: Path, contents: Mapping[Path, Piece], subfolders: Iterable[Path], denied: int) -> None:
        """A folder that appears whole, as a server which watches for it expects."""
        self._make_folder(path.parent)
        root = self._name_beside(path)
        for folder in sorted({path, *subfolders, *(file.parent for file in contents)}):
            (root / folder.relative_to(path)).mkdir(0o777 & ~denied, parents=True, exist_ok=True)
        for file, content in contents.items():
            _create(root / file.relative_to(path), 0o666 & ~denied)
            fill(root / file.relative_to(path), content)
        self._renames.append((root, path))

    def replace(
        self,
        contents: Mapping[Path, Piece],
        links: Mapping[Path, Path],
        subfolders: Iterable[Path],
        removed: Iterable[Path],
        denied: int,
    ) -> None:
        """Files that belong together, the main one last.

        The old main file goes first, so that at no moment does a model lie beside another's weights.
        """
        *parts, main = contents
        self._make_folder(main.parent)
        like_main = self._status(main)
        for folder in (*subfolders, *(path.parent for path in parts)):
            self._make_folder(folder, like_main)
        staged = {path: self._write(path, contents[path], self._status(path) or like_main, denied) for path in contents}
        for alias, target in links.items():
            staged = {alias: self._name_beside(alias), **staged}
            os.symlink(os.path.relpath(target, alias.parent), staged[alias])
        old = [path for path in (*parts, *removed) if path not in self._reserved and os.path.lexists(path)]
        if parts or old:
            self._locked.add(main.parent)
        if old or self._last:
            self._renames += [(path, self._name_beside(path)) for path in (main, *old)]
        else:
            self._last = staged.pop(main), main
        self._renames += [(temporary, path) for path, temporary in staged.items()]

    def commit(self) -> None:
        done: list[tuple[Path, Path]] = []
        with contextlib.ExitStack() as stack:
            for folder in sorted(self._locked):
                stack.enter_context(_lock(folder))
            stack.enter_context(signals.uninterrupted())
            try:
                for source, target in self._renames:
                    if source in self._temporary or os.path.isfile(source) or os.path.islink(source):
                        os.replace(source, target)
                        done.append((source, target))
                if self._last:
                    os.replace(*self._last)
            except BaseException:
                self._temporary -= {target for _, target in done}  # The old files must stay, should undoing fail too.
                for source, target in reversed(done):
                    os.replace(target, source)
                raise
            self._reserved, self._made_folders = set(), []

    def clean_up(self) -> None:
        with signals.uninterrupted():
            for path in (*self._temporary, *self._reserved):
                if os.path.isdir(path) and not os.path.islink(path):
                    import shutil

                    shutil.rmtree(path, ignore_errors=True)
                with contextlib.suppress(OSError):
                    os.unlink(path)
            for folder in reversed(self._made_folders):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)

    def _status(self, path: Path) -> os.stat_result | None:
        return os.stat(path) if path not in self._reserved and os.path.isfile(path) else None

    def _write(self, path: Path, content: Piece, like: os.stat_result | None, denied: int) -> Path:
        temporary, mode = self._name_beside(path), 0o600 if like else 0o666 & ~denied
        if not room.claim(temporary, len(content), mode):
            _create(temporary, mode)
        fill(temporary, content)
        if like:
            _resemble(temporary, like, stat.S_IMODE(like.st_mode))
        return temporary

    def _name_beside(self, path: Path) -> Path:
        self._temporary.add(name := path.with_name(f".gir-{os.urandom(6).hex()}.tmp"))
        return name

    def _make_folder(self, path: Path, like: os.stat_result | None = None) -> None:
        """`like` is a file whose readers the folder is for."""
        for folder in reversed([folder for folder in (path, *path.parents) if not os.path.lexists(folder)]):
            with signals.uninterrupted(), contextlib.suppress(FileExistsError):  # Another job may have been quicker.
                os.mkdir(folder)
                self._made_folders.append(folder)
                if like:
                    _resemble(folder, like, 0o700 | like.st_mode & 0o666 | (like.st_mode & 0o444) >> 2)


def _create(path: Path, mode: int) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))


def _resemble(path: Path, like: os.stat_result, mode: int) -> None:
    """As far as this user and this file system allow."""
    for owner, group in ((-1, like.st_gid), (like.st_uid, -1)) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(path, owner, group)
    with contextlib.suppress(OSError):
        os.chmod(path, mode)


@contextlib.contextmanager
def _lock(folder: Path) -> Iterator[None]:
    """Keep another job's renames from mixing with ours. Whoever holds the lock for long is no such job."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            deadline = time.monotonic() + _LOCK_SECONDS
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.005)
        yield
