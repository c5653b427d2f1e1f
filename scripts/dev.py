"""Run a development task, first setting up what it needs in `.venv`. Needs only Python 3.11 or later.

python scripts/dev.py example      optimize a small model, and print before and after
python scripts/dev.py test [ARGS]  run the tests, with the real runtimes as referees
python scripts/dev.py lint         run ruff, mypy and the check of import direction
python scripts/dev.py bench [ARGS] time gir beside its peers
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def call(*command: str | Path) -> None:
    if status := subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(status)


def install(extra: str = "") -> None:
    stamp, project = VENV / f"installed-{extra}", (ROOT / "pyproject.toml").read_text()
    if stamp.is_file() and stamp.read_text() == project:
        return
    print(f"Setting up {VENV} ...", file=sys.stderr)
    if not PYTHON.exists():
        call(sys.executable, "-m", "venv", VENV)
    call(PYTHON, "-m", "pip", "install", "--quiet", "--editable", f".[{extra}]" if extra else ".")
    stamp.write_text(project)


def main() -> None:
    match sys.argv[1:]:
        case ["example"]:
            install()
            call(PYTHON, "examples/quickstart.py")
        case ["test", *arguments]:
            install("test")
            call(PYTHON, "-m", "pytest", "-q", *(arguments or ["-n", "auto", "--dist", "loadfile"]))
        case ["lint"]:
            install("lint")
            call(PYTHON, "-m", "ruff", "check", ".")
            call(PYTHON, "-m", "ruff", "format", "--check", ".")
            call(PYTHON, "scripts/typecheck.py")
            call(PYTHON, "scripts/check_imports.py")
        case ["bench", *arguments]:
            install("bench")
            call(PYTHON, "-m", "pip", "install", "--quiet", "--no-deps", "tf2onnx")  # It pins an old protobuf.
            call(PYTHON, "benchmarks/run.py", *arguments)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
