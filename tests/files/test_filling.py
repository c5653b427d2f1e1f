import os
import subprocess
import sys

import numpy as np
import pytest
from referees import onnx_model

from gir.exporters.writer.filling import fill
from gir.io.storage import Deferred, File, Rope
from gir.ir.tensor import contiguous


@pytest.mark.parametrize("missing", [None, "pread", "copy_file_range"])
@pytest.mark.parametrize(("head", "start"), [(0, 0), (4096, 8192), (3, 0), (0, 5)])
def test_ranges_arrive_whole_at_any_alignment(tmp_path, monkeypatch, head, start, missing):
    if missing:
        monkeypatch.delattr(os, missing, raising=False)
    (tmp_path / "in").write_bytes(data := np.random.default_rng(0).bytes((9 << 20) + 11))
    (tmp_path / "out").touch()
    whole = File(tmp_path / "in").whole()
    fill(tmp_path / "out", Rope([b"h" * head, whole.slice(start, len(data)), Deferred(3, lambda: b"end")]))
    assert (tmp_path / "out").read_bytes() == b"h" * head + data[start:] + b"end"


@pytest.mark.parametrize("shape", [(70, 256), (256, 70), (130, 1024), (3, 65, 256)])
def test_a_transposed_weight_is_put_in_order(shape):
    transposed = np.arange(np.prod(shape), dtype=np.float32).reshape(shape).T
    result = contiguous(transposed)
    assert result.flags.c_contiguous
    np.testing.assert_array_equal(result, transposed)


@pytest.mark.parametrize("has_plugin", [False, True])
def test_leaving_quickly_loses_no_output(tmp_path, has_plugin):
    (tmp_path / "m.onnx").write_bytes(onnx_model("g (float[2] x) => (float[2] y) { y = Neg(x) }").SerializeToString())
    (tmp_path / "plugin.py").write_text("log = open('log', 'w')\nlog.write('never closed')")
    script = "import atexit; atexit.register(print, 'bye'); from gir.cli.main import main; main()"
    command = [sys.executable, "-c", script, "optimize", "m.onnx", "-o", "v.onnx", *["--plugin=plugin.py"] * has_plugin]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert "operators" in done.stdout and done.stdout.endswith("bye\n")
    assert not has_plugin or (tmp_path / "log").read_text() == "never closed"
