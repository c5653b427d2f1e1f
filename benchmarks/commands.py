"""Time the commands that `run.py` leaves out on the zoo's ONNX and GraphDef files, each beside its peer if it has one.

Run `run.py` first, which builds the zoo. Each figure is a geometric mean over the models, of whole processes.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from run import GIR, HERE, timed

COMMANDS = {
    "copy": "convert {model} -o {out}",
    "extract": "optimize {model} -o {out} --passes extract --inputs {inputs} --outputs {outputs}",
    "compose": "compose {model} {follower} -o {out} --connect {outputs}=a",
    "run": "run {model} --feed {feeds} -o {out}.npz",
    "verify": "verify {model} {model} --data {feeds}",
    "summarize": "summarize {model}",
    "cost": "cost {model}",
    "draw": "draw {model} -o {out}.dot",
    "explain": "explain {model} {outputs}",
    "diff": "diff {model} {model}",
    "partition": "partition {model} -o {out}",
}
PEERS = {
    "onnx": {
        "copy": "onnx_copy",
        "extract": "onnx_extract",
        "compose": "onnx_compose",
        "run": "runtime",
        "summarize": "onnxslim_inspect",
    },
    "graphdef": {"copy": "tf_copy", "extract": "tf_extract", "run": "runtime"},
}


def seconds(command: list[str], scratch: Path, runs: int) -> float:
    times = []
    for _ in range(runs):
        if (run := timed(command, 300)) is None:
            sys.exit(f"this failed: {' '.join(command)}")
        times.append(run[0])
        subprocess.run(["rm", "-rf", *scratch.glob("out*")], check=True)
    return statistics.median(times)


def measure(name: str, folder: Path, case: dict[str, Any], runs: int) -> list[float]:
    """The seconds of gir, and of the peer if there is one."""
    with tempfile.TemporaryDirectory() as temporary:
        scratch, model = Path(temporary), folder / case["model"]
        out, feeds, follower = scratch / f"out{model.suffix}", scratch / "feeds.npz", scratch / "follower.onnx"
        sample = np.load(folder / "sample_0.npz")
        np.savez(feeds, **{key: sample[f"in_{place}"] for place, key in enumerate(case["inputs"])})
        if name == "compose":
            write_follower(follower, sample["out_0"].ndim, model)
        ends = {side: ",".join(case[side]) for side in ("inputs", "outputs")}
        words = COMMANDS[name].split()
        commands = [[GIR, *(w.format(model=model, out=out, feeds=feeds, follower=follower, **ends) for w in words)]]
        if peer := PEERS[case["format"]].get(name):
            commands.append([sys.executable, str(HERE / "peers.py"), peer, str(folder), str(out)])
        return [seconds(command, scratch, runs) for command in commands]


def write_follower(path: Path, rank: int, leader: Path) -> None:
    """`onnx.compose` wants the two to have one IR version and opset."""
    import onnx

    sizes = ",".join("?" * rank)
    text = f'<ir_version: 8, opset_import: ["": 18]> g (float[{sizes}] a) => (float[{sizes}] b) {{ b = Sin(a) }}'
    follower = onnx.parser.parse_model(text)
    if leader.suffix == ".onnx":
        first = onnx.load(leader)
        follower.ir_version = first.ir_version
        follower.opset_import[0].version = next(each.version for each in first.opset_import if not each.domain)
    onnx.save(follower, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commands", nargs="+", default=list(COMMANDS), choices=COMMANDS)
    parser.add_argument("--formats", nargs="+", default=list(PEERS), choices=PEERS)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache" / "gir", help="where models are kept")
    options = parser.parse_args()
    cases = {file.parent: json.loads(file.read_text()) for file in sorted(options.folder.glob("zoo/*/case.json"))}
    print("| command | format | seconds | longest | peer | gir's share | at worst |\n" + "| --- " * 7 + "|")
    for name in options.commands:
        for format in options.formats:
            rows = [
                measure(name, folder, case, options.runs) for folder, case in cases.items() if case["format"] == format
            ]
            ours, shares = [row[0] for row in rows], [row[0] / row[1] for row in rows if row[1:]]
            cells = [name, format, f"{statistics.geometric_mean(ours):.2f}", f"{max(ours):.2f}", "", "", ""]
            if shares:
                cells[4:] = PEERS[format][name], f"{statistics.geometric_mean(shares):.2f}", f"{max(shares):.2f}"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
