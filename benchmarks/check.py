"""Check a result against its case's answers, and print its number of working operators: check.py CASE RESULT."""

import json
import sys
from pathlib import Path

import numpy as np
import runtimes

IDLE = {"Const", "Constant", "Placeholder"}


def operators(path: Path) -> int:
    if path.suffix == ".tflite":
        from tensorflow.lite.python import schema_py_generated as schema

        lite = schema.Model.GetRootAs(path.read_bytes())
        return sum(lite.Subgraphs(index).OperatorsLength() for index in range(lite.SubgraphsLength()))
    if path.suffix != ".onnx":
        graph = runtimes.read_graph_def(path)
        return sum(
            node.op not in IDLE for node in [*graph.node, *(n for f in graph.library.function for n in f.node_def)]
        )
    import onnx

    model = onnx.load(path, load_external_data=False)
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    for node in nodes:
        nodes.extend(inner for attr in node.attribute for graph in (attr.g, *attr.graphs) for inner in graph.node)
    return sum(node.op_type not in IDLE for node in nodes)


def main() -> None:
    folder, result = map(Path, sys.argv[1:])
    case = json.loads((folder / "case.json").read_text())
    run = runtimes.load(result, case)
    for file in sorted(folder.glob("sample_*.npz")):
        sample = np.load(file)
        for index, answer in enumerate(run([sample[f"in_{i}"] for i in range(len(case["inputs"]))])):
            wanted = sample[f"out_{index}"]
            np.testing.assert_allclose(answer, wanted, rtol=1e-3, atol=1e-4 * np.abs(wanted).max())
    print(operators(result))


if __name__ == "__main__":
    main()
