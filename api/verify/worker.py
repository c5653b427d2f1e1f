"""A process of its own for each runtime, since one may abort on inputs that it did not expect."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import os
import pickle
import re
import subprocess
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from gir.errors import GirError

PATIENCE = 600.0  # Seconds. A queue that nothing fills would block for ever.
_READY = b"ready to serve\n"
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"  # A status code, and our scratch file.
    r"|/\S+\.(?:h|cc):\d+ [^(\n]*\([^()\n]*\)(?: const)? "  # A place in the C++ source.
    r"|(?s:Graph execution error:.*?\nNode: '[^']*'|Original stack trace.*)"
)
_MAX_REASON = 400


class RunError(GirError):
    """A runtime refused a model, or the inputs that it was given."""


class Remote:
    """The result of `make(*arguments)` in a runtime's process. If that dies, the next call makes it afresh."""

    def __init__(self, runtime: str, make: Callable[..., Any], *arguments: Any) -> None:
        self._runtime, self._recipe = runtime, (make, arguments)
        self._process: subprocess.Popen[bytes] | None = None
        self._open()

    def _open(self) -> None:
        if self._process is None:
            self._process = _take(self._runtime)
            try:
                self._ask(self._recipe, PATIENCE)
            except BaseException:
                self.close()
                raise

    def call(self, method: str, *arguments: Any, seconds: float = PATIENCE) -> Any:
        self._open()
        return self._ask((method, arguments), seconds)

    def close(self) -> None:
        if self._process is not None:
            with contextlib.suppress(RunError):
                self._ask((object, ()), PATIENCE)  # The process lets go of what it held.
                _idle[self._runtime].append(self._process)
            self._process = None

    def _ask(self, request: tuple[Any, tuple[Any, ...]], seconds: float) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout
        late = threading.Event()

        def give_up() -> None:
            late.set()
            process.kill()

        timer = threading.Timer(seconds, give_up)
        timer.start()
        try:
            pickle.dump(request, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            reply, error = pickle.load(process.stdout)
        except BaseException as interruption:
            self._process = None
            _stop(process)
            if not isinstance(interruption, EOFError | BrokenPipeError | pickle.UnpicklingError):
                raise
            what = f"gave no answer in {seconds:g} s" if late.is_set() else "crashed"
            raise RunError(f"{self._runtime} {what}") from None
        finally:
            timer.cancel()
        if isinstance(error, RunError):
            raise RunError(f"{self._runtime} says: {error}")
        if error is not None:
            raise error
        return reply


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """Goes around calls of a runtime, and nothing else: what they raise is the runtime's verdict."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # The runtimes' errors have no base class in common.
        reason = " ".join(_NOISE.sub("", str(getattr(error, "message", error))).split())
        raise RunError(reason[:_MAX_REASON] or repr(error)) from error


def imported(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except Exception as error:  # Beside a numpy that it does not know, a runtime may raise anything.
        raise GirError(f"cannot import {module}: {error}") from None


_idle: defaultdict[str, list[subprocess.Popen[bytes]]] = defaultdict(list)  # Importing a runtime takes seconds.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_idle.clear)


def _take(runtime: str) -> subprocess.Popen[bytes]:
    while _idle[runtime]:
        if (process := _idle[runtime].pop()).poll() is None:
            return process
        _stop(process)
    command = [sys.executable, "-P", "-c", "from gir.api.verify.worker import serve; serve()"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    assert process.stdout
    # Python's start-up files may print something first.
    if not any(line.endswith(_READY) for line in process.stdout):
        _stop(process)
        raise GirError(f"cannot start {sys.executable} to run {runtime}")
    return process


def _stop(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


@atexit.register
def _stop_idle() -> None:
    for processes in _idle.values():
        while processes:
            _stop(processes.pop())


def serve() -> None:
    """Answer requests until the other end closes. Each makes the object to hold, or calls a method of it."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for stream in (0, 1, 2):  # Runtimes log, and models print.
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    replies.write(_READY)
    held = None
    while True:
        replies.flush()
        reply: Any = None
        error: Exception | None = None
        try:
            target, arguments = pickle.load(requests)
            if isinstance(target, str):
                reply = getattr(held, target)(*arguments)
            else:
                held = target(*arguments)
        except EOFError:
            return
        except (GirError, MemoryError) as expected:
            error = expected
        except Exception:
            error = RuntimeError(f"gir failed in a runtime's process:\n{traceback.format_exc()}")
        pickle.dump((reply, error), replies, pickle.HIGHEST_PROTOCOL)
