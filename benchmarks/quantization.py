"""Measure `gir quantize`: quantization.py FOLDER [--runs N] [--max-error E].

Each subfolder is a case: `model.onnx`, .npz files in `calibration/` and `trial/`, and `quantize.json`, whose "job" is
"int8" or "int4". Results run in ONNX Runtime with its optimizer on and one thread. GIR names the command.

A model with one row of scores for each sample gets its top-1 agreement with the float model. An int4 case is a language
model that gives hidden states, and gets its perplexity, with its embedding table in float as the head.
"""

import argparse
import json
import os
import shlex
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

GIR = shlex.split(os.environ.get("GIR", "gir"))
COLUMNS = ("model", "error reported", "error on trial samples", "speed-up", "size", "seconds", "peak MB", "quality")


def session(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def speedup(runners: list[Any], feed: dict[str, Any]) -> float:
    best = [np.inf] * 2
    for turn in range(48):
        start = time.thread_time()
        runners[side := turn // 3 % 2].run(None, feed)
        best[side] = min(best[side], time.thread_time() - start)
    return best[0] / best[1]


def perplexity(states: list[Any], feeds: list[dict[str, Any]], head: Any) -> float:
    losses = []
    for hidden, feed in zip(states, feeds, strict=True):
        logits, following = hidden[:-1] @ head.T, feed["input_ids"][0, 1:]
        logits -= logits.max(1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(following)), following])
    return float(np.exp(np.concatenate(losses).mean()))


def quality(case: Path, is_language: bool, feeds: list[dict[str, Any]], answers: list[list[Any]]) -> str:
    if is_language:
        table = max(onnx.load(case / "model.onnx").graph.initializer, key=lambda tensor: np.prod(tensor.dims))
        before, after = (perplexity(states, feeds, onnx.numpy_helper.to_array(table)) for states in answers)
        return f"perplexity {after:.1f}, from {before:.1f}"
    if all(len(y) == 1 for y in answers[0]):
        agreed = sum(a.argmax() == b.argmax() for a, b in zip(*answers, strict=True))
        return f"top-1 agrees on {agreed} of {len(feeds)}"
    return ""


def measure(case: Path, scratch: Path, flags: list[str], runs: int) -> list[str]:
    is_language = json.loads((case / "quantize.json").read_text())["job"] == "int4"
    model, out, usage = case / "model.onnx", scratch / "out.onnx", scratch / "usage"
    command = [*GIR, "quantize", model, "-o", out, "--data", case / "calibration", "--json"]
    command += ["--weights", "int4"] if is_language else flags
    costs = []
    for _ in range(runs):
        printed = subprocess.check_output(["/usr/bin/time", "-o", usage, "-f", "%e %M", *command])
        costs.append([*map(float, usage.read_text().split())])
    seconds, kilobytes = min(costs)
    feeds = [dict(np.load(file)) for file in sorted((case / "trial").glob("*.npz"))]
    runners = [session(model), session(out)]
    answers = [[(y := run.run(None, feed)[0]).reshape(-1, y.shape[-1]) for feed in feeds] for run in runners]
    wanted, given = (np.concatenate(each).astype(np.float64) for each in answers)
    timed = {name: x[:, :1] if is_language else x for name, x in feeds[0].items()}
    return [
        case.name,
        f"{json.loads(printed)['error']:.3f}",
        f"{np.linalg.norm(given - wanted) / np.linalg.norm(wanted - wanted.mean(0)):.3f}",
        f"{speedup(runners, timed):.1f}",
        f"{sum(file.stat().st_size for file in scratch.glob('out.onnx*')) / model.stat().st_size:.3f}",
        f"{seconds:.1f}",
        f"{kilobytes / 1024:.0f}",
        quality(case, is_language, feeds, answers),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runs", type=int, default=1, help="report the fastest of so many")
    parser.add_argument("--max-error", help="the budget of the int8 cases")
    args = parser.parse_args()
    print("|", " | ".join(COLUMNS), "|\n|", " | ".join(["---"] * len(COLUMNS)), "|")
    for case in sorted(file.parent for file in args.folder.rglob("quantize.json")):
        with tempfile.TemporaryDirectory() as scratch:
            row = measure(case, Path(scratch), ["--max-error", args.max_error] if args.max_error else [], args.runs)
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
