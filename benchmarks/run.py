"""Build the benchmark models, then time gir beside its peers as whole processes, file to file.

Every result of gir's is checked against the framework's own answers. GIR may name another installation of the
command. Needs a Unix, for `os.wait4`.
"""

import argparse
import compileall
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from peers import DEPLOY_RECIPE

HERE = Path(__file__).resolve().parent
GIR = os.environ.get("GIR") or str(Path(sys.executable).with_name("gir"))
# For each job and each format that it takes: the output's suffix, and the peers.
JOBS = {
    "optimize": {
        "onnx": (".onnx", ["ort_basic", "onnxsim", "onnxslim", "onnxscript"]),
        "graphdef": (".pb", ["grappler", "graph_transforms"]),
    },
    "convert": {"saved_model": (".onnx", ["tf2onnx"])},
    "tflite": {"saved_model": (".tflite", ["tf_lite_converter"]), "onnx": (".tflite", [])},
    "freeze": {"saved_model": (".pb", ["tf_freeze"])},
    "transform": {"graphdef": (".pb", ["graph_transforms"])},
}


class Figures(NamedTuple):
    seconds: float
    megabytes: float
    operators: int


def timed(command: list[str], limit: float) -> tuple[float, float] | None:
    """Seconds and peak megabytes, or None if the command fails or overruns."""
    start = time.perf_counter()
    process = subprocess.Popen(["timeout", str(limit), *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    return None if status else (time.perf_counter() - start, usage.ru_maxrss / 1024)


def command_line(tool: str, job: str, folder: Path, case: dict[str, Any], out: Path) -> list[str]:
    if tool != "gir":
        return [sys.executable, str(HERE / "peers.py"), tool, str(folder), str(out)]
    model = folder / case["model"]
    ends = [f"--{side}={','.join(case[side])}" for side in ("inputs", "outputs") if case["format"] == "graphdef"]
    if job == "transform":
        return [GIR, job, f"--in_graph={model}", f"--out_graph={out}", f"--transforms={DEPLOY_RECIPE}", *ends]
    return [GIR, "optimize", str(model), "-o", str(out), *ends]


def measure(tool: str, job: str, folder: Path, case: dict[str, Any], options: argparse.Namespace) -> Figures | None:
    runs = []
    for number in range(options.runs):
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch, "out" + JOBS[job][case["format"]][0])
            command = command_line(tool, job, folder, case, out)
            if (run := timed(command, options.limit)) is None:
                return None
            runs.append(run)
            if number == 0:
                check = [sys.executable, str(HERE / "check.py"), str(folder), str(out)]
                checked = subprocess.run(check, capture_output=True, text=True)
                if checked.returncode:
                    return None
    return Figures(statistics.median(s for s, _ in runs), max(mb for _, mb in runs), int(checked.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="names from zoo.py or scale.py (default: all of the zoo)")
    parser.add_argument("--scale", action="store_true", help="use the very large graphs of scale.py")
    parser.add_argument("--jobs", nargs="+", default=list(JOBS), choices=JOBS)
    parser.add_argument("--peers", help="just these, separated by commas")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--limit", type=float, default=120, help="seconds that one run may take")
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache" / "gir", help="where models are kept")
    options = parser.parse_args()
    if not shutil.which(GIR):
        sys.exit("install gir in this environment first")
    for part in ("gir", "importers", "exporters", "passes", "api", "cli"):
        compileall.compile_dir(HERE.parent / part, quiet=1)
    suite = "scale" if options.scale else "zoo"
    subprocess.run([sys.executable, HERE / f"{suite}.py", options.folder / suite, *options.models], check=True)

    ratios, failed = defaultdict(list), False
    print("| job | model | tool | seconds | peak MB | operators |\n" + "| --- " * 6 + "|")
    for job, file in itertools.product(options.jobs, sorted((options.folder / suite).glob("*/case.json"))):
        name, case = file.parent.name, json.loads(file.read_text())
        if case["format"] not in JOBS[job] or (options.models and name.removesuffix("_saved") not in options.models):
            continue
        peers = [peer for peer in JOBS[job][case["format"]][1] if not options.peers or peer in options.peers.split(",")]
        rows = {tool: measure(tool, job, file.parent, case, options) for tool in ("gir", *peers)}
        for tool, row in rows.items():
            cells = f"{row.seconds:.2f} | {row.megabytes:.0f} | {row.operators}" if row else "failed | |"
            print(f"| {job} | {name} | {tool} | {cells} |", flush=True)
        ours, theirs = rows.pop("gir"), [row for row in rows.values() if row]
        failed |= ours is None
        for index, figure in enumerate(Figures._fields if ours and theirs else ()):
            ratios[f"{job} {case['format']}", figure].append(ours[index] / min(row[index] for row in theirs))
    print()
    for (kind, figure), values in ratios.items():
        print(f"{kind} {figure}: {statistics.geometric_mean(values):.3f} of the best peer's, in geometric mean")
    sys.exit(failed)


if __name__ == "__main__":
    main()
