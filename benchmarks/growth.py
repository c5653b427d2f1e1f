"""How the processor time of each command, and of its library call, grows when a graph gets ten times as many nodes.

Each run is in a process of its own, which has done the job before, and what a tiny graph takes is left out. By
default every graph meets every command once, and the formats and doors take turns; `--turn` deals them anew, and
`--all` runs every combination. Exits 1 if a run fails or takes over 12 times as long. Needs a Unix, for `fork`.
"""

import argparse
import contextlib
import gc
import io
import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Container, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads would count as processor time.

import numpy as np
from growth_graphs import SHAPES, TF_SHAPES, Shape

import gir
from gir.cli.main import dispatch
from gir.io import formats

MAX_RATIO = 12
LONG_ENOUGH = 5  # Seconds.
RESOLUTION = 0.005  # Seconds. Less than this is noise.
DOORS = ("command", "library")
TRANSFORMS = "remove_nodes(op=Identity) fold_constants fold_batch_norms merge_duplicate_nodes sort_by_execution_order"

# Each format, with the one that `convert` turns it into.
FORMATS = {
    "onnx": "graphdef",
    "graphdef": "onnx",
    "saved_model": "onnx",
    "metagraph": "onnx",
    "onnx_text": "graphdef_text",
    "graphdef_text": "onnx_text",
    "tflite": "onnx",
}
ONLY_IN = {
    "sequences": ("onnx", "onnx_text"),
    "variables": ("saved_model",),
    "signatures": ("saved_model", "metagraph"),
    "own_inputs": ("saved_model", "metagraph"),
}
# Each node's result is larger than the last one's, so the arithmetic of running these is itself quadratic.
SWELLING = ("concats", "concats_in_front", "concats_apart", "sequences", "pads_and_slices")


class Job(NamedTuple):
    """The files of one run."""

    model: Path
    tiny: Path  # A model that takes the first one's `y`.
    feeds: Path
    out: Path
    other: Path  # An output in the format to convert to.

    def load(self) -> gir.Model:
        return gir.load(self.model)

    def rewrite(self, function: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
        function(model := self.load(), *arguments, **keywords)
        gir.save(model, self.out)


class Command(NamedTuple):
    line: str
    call: Callable[[Job], object]
    dialects: tuple[str, ...] = ()  # If it is not for all.
    runs_model: bool = False
    shapes: Container[str] = SHAPES | TF_SHAPES


LAYERED = ("convolutions", "products", "shared_weights", "parallel_layers")


def quantizing(suffix: str, *flags: str, **keywords: Any) -> Command:
    """Noise grows without bound in so deep a model, so the budget is one that any result meets."""

    def call(job: Job) -> None:
        format = formats.for_output(out := Path(f"{job.out}{suffix}")).name
        gir.quantize(model := job.load(), job.feeds, max_error=1e6, interpret=True, format=format, **keywords)
        gir.save(model, out)

    line = f"quantize {{model}} -o {{out}}{suffix} --data {{feeds}} --max-error 1e6 --interpret -q {' '.join(flags)}"
    return Command(line, call, runs_model=True, shapes=LAYERED)


COMMANDS = {
    "optimize": Command("optimize {model} -o {out} -q", lambda job: job.rewrite(gir.optimize)),
    "copy": Command("convert {model} -o {out} -q", lambda job: gir.save(job.load(), job.out)),
    "convert": Command("convert {model} -o {other} -q", lambda job: gir.save(job.load(), job.other)),
    "to_tflite": Command(
        "convert {model} -o {out}.tflite -q",
        lambda job: gir.save(job.load(), f"{job.out}.tflite"),
        ("onnx", "tf"),
    ),
    "quantize": quantizing(".onnx"),
    "quantize_weights": quantizing(".onnx", "--weights=int8", weights="int8"),
    "quantize_tflite": quantizing(".tflite"),
    "extract": Command(
        "optimize {model} -o {out} -q --inputs x --outputs y --passes extract",
        lambda job: gir.save(gir.extract(job.load(), ["x"], ["y"]), job.out),
    ),
    "freeze": Command("freeze {model} -o {out} -q", lambda job: job.rewrite(gir.freeze), ("tf",)),
    "compose": Command(
        "compose {model} {tiny} -o {out} --connect y=a -q",
        lambda job: gir.save(gir.compose(job.model, job.tiny, {"y": "a"}), job.out),
    ),
    "transform": Command(
        "transform --in_graph={model} --out_graph={out} --inputs=x --outputs=y --transforms={transforms}",
        lambda job: job.rewrite(gir.transform, TRANSFORMS, ["x"], ["y"]),
        ("tf",),
    ),
    "summarize": Command("summarize {model}", lambda job: str(gir.summarize(job.model))),
    "cost": Command("cost {model}", lambda job: str(gir.cost(job.load()))),
    "draw": Command("draw {model} -o {out}.dot", lambda job: gir.draw(job.model, "dot")),
    "explain": Command("explain {model} y", lambda job: str(gir.explain(job.model, "y"))),
    "diff": Command("diff {model} {model}", lambda job: str(gir.diff(job.model, job.model))),
    # On gir's interpreter, since a runtime's growth is its own.
    "verify": Command(
        "verify {model} {model} --interpret --samples 1",
        lambda job: gir.verify(job.model, job.model, interpret=True, samples=1),
        runs_model=True,
    ),
    "run": Command(
        "run {model} --feed {feeds} -o {out}.npz",
        lambda job: gir.run(job.load(), dict(np.load(job.feeds))),
        runs_model=True,
    ),
    "partition": Command("partition {model} -o {out}", lambda job: job.rewrite(gir.partition)),
}


class Usage(NamedTuple):
    seconds: float
    megabytes: float


class Failure(Exception):
    pass


def forked(*functions: Callable[[], object], limit: int) -> Usage:
    """Call them in a silent child, which may take so many seconds. Gives the last one's time less the one's before."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            resource.setrlimit(resource.RLIMIT_CPU, (limit, limit))
            with silence():
                *_, before, last = map(seconds_for, functions)
            sender.send(max(last - before, RESOLUTION))
        except Exception as error:
            sender.send(" ".join(str(error).split())[:200] or repr(error))
        finally:
            os._exit(0)
    sender.close()
    _, status, usage = os.wait4(child, 0)
    if os.WIFSIGNALED(status):
        is_late = os.WTERMSIG(status) in (signal.SIGXCPU, signal.SIGKILL)
        raise Failure(f"stopped after {usage.ru_utime + usage.ru_stime:.0f} s" if is_late else "crashed")
    if isinstance(outcome := receiver.recv(), str):
        raise Failure(outcome)
    return Usage(outcome, usage.ru_maxrss / 1024)


def seconds_for(function: Callable[[], object]) -> float:
    start = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])  # Under a limit, `process_time` counts in whole ticks.
    function()
    return sum(resource.getrusage(resource.RUSAGE_SELF)[:2]) - start


@contextlib.contextmanager
def silence() -> Iterator[None]:
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
        yield


def write(text: str, path: Path, format: str) -> None:
    """Save a graph in any format, with its nodes as they are, and beside it an array for each input."""
    model = gir.parse(text)
    feeds: dict[str, Any] = {
        x.name: np.ones([size if isinstance(size, int) else 2 for size in x.shape or ()], x.dtype.numpy)
        for x in model.graph.inputs
    }
    np.savez(path.with_name("feeds.npz"), **feeds)
    if formats.named(format).dialect != model.dialect.name:
        model = gir.convert(model, format, skip=["simplify"])
    gir.save(model, path, format)


class Bench:
    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._models: dict[tuple[Shape, int, str], Path | Failure] = {}
        self._imported: set[tuple[str, str]] = set()

    def _model(self, shape: Shape, size: int, format: str) -> Path:
        if (key := (shape, size, format)) not in self._models:
            path = self._models[key] = Path(tempfile.mkdtemp(dir=self._folder), f"model{formats.named(format).suffix}")
            try:
                forked(gc.disable, lambda: write(shape(size), path, format), limit=self._limit)
            except Failure as failure:
                self._models[key] = Failure(f"writing the model: {failure}")
        if isinstance(found := self._models[key], Failure):
            raise found
        return found

    def _job(self, shape: str, size: int, format: str) -> Job:
        model = self._model((SHAPES | TF_SHAPES)[shape], size, format)
        (results := self._folder / "results").mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=results))
        out, other = (folder / f"out{formats.named(name).suffix}" for name in (format, FORMATS[format]))
        return Job(model, self._model(follower, 0, format), model.with_name("feeds.npz"), out, other)

    def measure(self, shape: str, command: str, format: str, door: str, size: int) -> Usage:
        shutil.rmtree(self._folder / "results", ignore_errors=True)
        if (command, format) not in self._imported:  # Here, so that no child need do it again.
            self._imported.add((command, format))
            with silence():
                perform(COMMANDS[command], "command", self._job("convolutions", 20, format))
            gc.enable()
            gc.freeze()
        tiny = ("convolutions", 9) if COMMANDS[command].shapes is LAYERED else ("chain", 3)
        jobs = [self._job(*graph, format) for graph in (("convolutions", 20), tiny, (shape, size))]
        return forked(*(partial(perform, COMMANDS[command], door, job) for job in jobs), limit=self._limit)


def follower(size: int) -> str:
    return "model onnx 18\ngraph(a: float32[...]) {\nb = Sin(a)\nreturn b\n}"


def perform(command: Command, door: str, job: Job) -> None:
    if door == "library":
        command.call(job)
        return
    gc.disable()  # As the `gir` process does.
    words = [word.format(**job._asdict(), transforms=TRANSFORMS) for word in command.line.split()]
    with contextlib.redirect_stderr(said := io.StringIO()):
        if dispatch(words):
            raise Failure(said.getvalue())


def cells(options: argparse.Namespace) -> Iterator[tuple[str, str, str, str]]:
    for (row, shape), (column, command) in itertools.product(enumerate(options.shapes), enumerate(options.commands)):
        if shape not in COMMANDS[command].shapes or (shape in SWELLING and COMMANDS[command].runs_model):
            continue
        dialects = ("tf",) if shape in TF_SHAPES else COMMANDS[command].dialects
        fitting = [name for name in options.formats if name in ONLY_IN.get(shape, FORMATS)]
        fitting = [name for name in fitting if not dialects or formats.named(name).dialect in dialects]
        if options.all:
            yield from itertools.product([shape], [command], fitting, options.doors)
        elif fitting:
            # Writing a model costs as much as a run, so a graph is in only two formats.
            turn = row + column + options.turn
            format = fitting[(2 * (row + options.turn) + column // 2 % 2) % len(fitting)]
            yield shape, command, format, options.doors[turn % len(options.doors)]


def compare(bench: Bench, cell: tuple[str, str, str, str], nodes: int, tries: int) -> tuple[int, Usage, float]:
    """The larger size, its run, and how many times as long that took.

    A ratio that is a little too high is measured again on more nodes, where noise and caches count for less, and
    whatever grows too fast for more.
    """
    while True:
        small, large = (bench.measure(*cell, size) for size in (nodes // 10, nodes))
        ratio, tries = large.seconds / small.seconds, tries - 1
        if ratio <= MAX_RATIO or ratio > 2 * MAX_RATIO or tries <= 0:
            return nodes, large, ratio
        nodes *= 3 if large.seconds < LONG_ENOUGH else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=3200, help="the larger size")
    tables = {"shapes": SHAPES | TF_SHAPES, "commands": COMMANDS, "formats": FORMATS, "doors": DOORS}
    for name, choices in tables.items():
        parser.add_argument(f"--{name}", nargs="+", default=list(choices), choices=list(choices))
    parser.add_argument("--all", action="store_true", help="every format and door for every graph and command")
    parser.add_argument("--turn", type=int, default=0, help="which formats and doors to begin with")
    parser.add_argument("--tries", type=int, default=3, help="how often to measure a ratio that is a little too high")
    parser.add_argument("--limit", type=int, default=120, help="seconds of processor time that one run may take")
    options = parser.parse_args()
    print("| graph | command | format | door | nodes | seconds | MB | times the time |")
    print("| --- " * 8 + "|", flush=True)
    faults = 0
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options.limit)
        for cell in cells(options):
            try:
                nodes, large, ratio = compare(bench, cell, options.nodes, options.tries)
                figures = f"{nodes} | {large.seconds:.2f} | {large.megabytes:.0f} | {ratio:.1f}"
                figures += " too slow" * (ratio > MAX_RATIO)
                faults += ratio > MAX_RATIO
            except Failure as failure:
                figures, faults = f"| | | failed: {failure}", faults + 1
            print(f"| {' | '.join(cell)} | {figures} |", flush=True)
    print(f"\n{faults} over {MAX_RATIO} times or failed, in {sum(os.times()[:4]):.0f} s of processor time")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
