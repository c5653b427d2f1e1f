"""How each command's processor time and memory grow when a graph gets ten times as many nodes.

Start-up, measured on a graph of ten nodes, is left out of a second ratio. Needs a Unix, for `os.wait4`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

GIR = str(Path(sys.executable).with_name("gir"))
COMMANDS = {
    "optimize": "optimize {model} -o {folder}/out{suffix} -q",
    "convert": "convert {model} -o {folder}/out{other} -q",
    "summarize": "summarize {model}",
    "cost": "cost {model}",
    "diff": "diff {model} {model}",
    "draw": "draw {model} -o {folder}/out.dot",
    "explain": "explain {model} t1",
    "partition": "partition {model} -o {folder}/out{suffix}",
}


def chain(size: int) -> str:
    steps = (f"t{i + 1} = {('Tanh', 'Identity', 'Sin')[i % 3]}(t{i})" for i in range(size))
    return f"g (float[n,4] t0) => (float[n,4] t{size}) {{ {' '.join(steps)} }}"


def fan_out(size: int) -> str:
    steps = (f"t{i} = LeakyRelu<alpha={i // 2}.5>(x)" for i in range(size))
    joined = ", ".join(f"t{i}" for i in range(size))
    return f"g (float[n,4] x) => (float[n,?] y) {{ {' '.join(steps)} y = Concat<axis=1>({joined}) }}"


def many_ends(size: int) -> str:
    inputs, outputs = (", ".join(f"float[4] {name}{i}" for i in range(size // 2)) for name in "xy")
    steps = (f"t{i} = Tanh(x{i}) y{i} = Identity(t{i})" for i in range(size // 2))
    return f"g ({inputs}) => ({outputs}) {{ {' '.join(steps)} }}"


def functions(size: int) -> str:
    count = size // 3
    calls = " ".join(f"t{i + 1} = local.f{i}(t{i})" for i in range(count))
    header = '<domain: "local", opset_import: ["": 18]>'
    bodies = " ".join(f"{header} f{i} (x) => (y) {{ u = Tanh(x) y = Sin(u) }}" for i in range(count))
    return f"g (float[n,4] t0) => (float[n,4] t{count}) {{ {calls} }} {bodies}"


def nesting(size: int) -> str:
    def branch(source: str, name: str, depth: int) -> str:
        inner = branch(source, f"{name}a", depth - 1) if depth else f"{name}a = Tanh({source})"
        return (
            f"{name} = If(c) <then_branch = g () => (float[n,4] {name}a) {{ {inner} }},"
            f" else_branch = g () => (float[n,4] {name}b) {{ {name}b = Sin({source}) }}>"
        )

    count = max(size // 41, 1)
    steps = " ".join(branch(f"t{i}", f"t{i + 1}", 19) for i in range(count))
    return f"g (float[n,4] t0, bool c) => (float[n,4] t{count}) {{ {steps} }}"


SHAPES: dict[str, Callable[[int], str]] = {f.__name__: f for f in (chain, fan_out, many_ends, functions, nesting)}
# In a process of its own, since a child's peak memory is never less than its parent's was.
_BUILD = "import onnx, onnx.parser, sys; onnx.save(onnx.parser.parse_model(sys.stdin.read()), sys.argv[1])"


def measure(command: str, model: Path, limit: int) -> tuple[float, float] | None:
    other = ".pb" if model.suffix == ".onnx" else ".onnx"
    words = command.format(model=model, folder=model.parent, suffix=model.suffix, other=other).split()
    process = subprocess.Popen(
        ["timeout", str(limit), GIR, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    return None if status else (usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=100_000, help="the larger size")
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--commands", nargs="+", default=list(COMMANDS), choices=COMMANDS)
    parser.add_argument("--tf", action="store_true", help="convert each graph to a GraphDef first")
    parser.add_argument("--limit", type=int, default=120, help="seconds that one run may take")
    options = parser.parse_args()
    print(
        "| graph | command | seconds | MB | times the time | less start-up | times the memory |\n" + "| --- " * 7 + "|"
    )
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as folder:
            models = []
            for size in (10, options.nodes // 10, options.nodes):
                model = Path(folder, f"{size}.onnx")
                text = f'<ir_version: 9, opset_import: ["": 18, "local": 1]> {SHAPES[shape](size)}'
                subprocess.run([sys.executable, "-c", _BUILD, model], input=text, text=True, check=True)
                if options.tf:
                    source, model = model, model.with_suffix(".pb")
                    subprocess.run([GIR, "convert", source, "-o", model, "-q", "--skip", "simplify"], check=True)
                models.append(model)
            for name in options.commands:
                start, small, large = (measure(COMMANDS[name], model, options.limit) for model in models)
                cells = "failed | | | |"
                if start and small and large:
                    growth = (large[0] - start[0]) / max(small[0] - start[0], 0.01)
                    ratios = f"{large[0] / small[0]:.1f} | {growth:.1f} | {large[1] / small[1]:.1f}"
                    cells = f"{large[0]:.2f} | {large[1]:.0f} | {ratios}"
                print(f"| {shape} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
