"""Export a language model with its cache, optimize it for opset 23, and check that it generates the same tokens.

    python scripts/try_language_model.py FOLDER

The exports are kept in the folder. Making them needs torch, transformers and onnxscript; a later run needs only
tokenizers and onnxruntime.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

EXPORTERS = ("script", "dynamo")
PROMPTS = ("The capital of France is", "Once upon a time, in a small village by the sea, there lived")


def export(name: str, attention: str, exporter: str, path: Path) -> None:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation=attention)
    config = model.config
    model.config.save_pretrained(path.parent)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(path.parent)

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, ids: Any, mask: Any, positions: Any, past: list[Any]) -> tuple[Any, ...]:
            cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
            out = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True)
            return out.logits, *(x for layer in out.past_key_values.layers for x in (layer.keys, layer.values))

    past = [torch.zeros(2, config.num_key_value_heads, 5, config.head_dim) for _ in range(2 * config.num_hidden_layers)]
    example = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 8, dtype=torch.int64), torch.arange(5, 8).repeat(2, 1)
    axes = {"ids": {0: "batch", 1: "new"}, "mask": {0: "batch", 1: "all"}, "positions": {0: "batch", 1: "new"}}
    axes |= {f"past_{index}": {0: "batch", 2: "old"} for index in range(len(past))}
    free = [dict.fromkeys(named, torch.export.Dim.DYNAMIC) for named in axes.values()]
    how = {"dynamic_shapes": (*free[:3], free[3:])} if exporter == "dynamo" else {"dynamic_axes": axes}
    outputs = ["logits", *(f"present_{index}" for index in range(len(past)))]
    with torch.no_grad():
        torch.onnx.export(
            Step().eval(),
            (*example, past),
            path,
            input_names=list(axes),
            output_names=outputs,
            opset_version=18,
            dynamo=exporter == "dynamo",
            **how,
        )


def generate(session: Any, prompts: list[list[int]], count: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Greedy tokens from an empty cache, with the prompts padded on the left; all the logits; and processor time."""
    longest = max(map(len, prompts))
    ids = np.array([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = np.array([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    ports = session.get_inputs()[3:]
    past = [np.zeros((len(prompts), port.shape[1], 0, port.shape[3]), np.float32) for port in ports]
    steps, start = [], time.process_time()
    for _ in range(count):
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :]
        cache = {port.name: array for port, array in zip(ports, past, strict=True)}
        logits, *past = session.run(None, {"ids": ids, "mask": mask, "positions": positions, **cache})
        ids, mask = logits[:, -1:].argmax(-1), np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
        steps.append(logits)
    seconds, logits = time.process_time() - start, np.concatenate(steps, 1)
    return logits[:, longest - 1 :].argmax(-1), logits, seconds


def check(original: Path, count: int) -> bool:
    import onnxruntime
    import tokenizers

    import gir

    model, fused = gir.load(original), original.with_suffix(".fused.onnx")
    gir.optimize(model, opset=23)
    gir.save(model, fused)
    counts = model.operator_counts()
    layers = json.loads((original.parent / "config.json").read_text())["num_hidden_layers"]
    print(f"{original.name}: {counts['Attention']} Attention, {counts['RotaryEmbedding']} RotaryEmbedding")
    passed = (counts["Attention"], counts["RotaryEmbedding"]) == (layers, 2 * layers)

    tokenizer = tokenizers.Tokenizer.from_file(str(original.parent / "tokenizer.json"))
    prompts = [tokenizer.encode(prompt).ids for prompt in PROMPTS]
    batches = {"one prompt": prompts[:1], "a padded batch": prompts}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = (onnxruntime.InferenceSession(path, options) for path in (original, fused))
    before, after = ([generate(session, batch, count) for batch in batches.values()] for session in sessions)
    for title, (wanted, old, slow), (tokens, new, fast) in zip(batches, before, after, strict=True):
        same, error = np.array_equal(tokens, wanted), np.abs(new - old).max() / np.abs(old).max()
        print(f"  {title}: {'the same' if same else 'OTHER'} tokens, logits within {error:.1e} of the largest,", end="")
        print(f" {slow:.2f} s -> {fast:.2f} s: {tokenizer.decode(tokens[0].tolist())!r}")
        passed &= same and error < 1e-4
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the exports of this model are kept")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--attention", choices=("sdpa", "eager"), default="sdpa")
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=EXPORTERS)
    parser.add_argument("--tokens", type=int, default=12)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    paths = {exporter: options.folder / f"{options.attention}_{exporter}.onnx" for exporter in options.exporters}
    for exporter, path in paths.items():
        if not path.exists():
            export(options.model, options.attention, exporter, path)
    results = [check(path, options.tokens) for path in paths.values()]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
