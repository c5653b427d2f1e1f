"""Run mypy on the source. It does not follow setuptools' package mapping, so it gets a folder of links that does."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PARTS = ("importers", "exporters", "passes", "api", "cli")

with tempfile.TemporaryDirectory() as scratch:
    package = Path(scratch, "gir")
    package.mkdir()
    for entry in [*(ROOT / "gir").iterdir(), *(ROOT / part for part in PARTS)]:
        (package / entry.name).symlink_to(entry)
    options = ["--config-file", str(ROOT / "pyproject.toml"), "--cache-dir", str(ROOT / ".mypy_cache")]
    sys.exit(subprocess.run([sys.executable, "-m", "mypy", *options, "-p", "gir"], cwd=scratch).returncode)
