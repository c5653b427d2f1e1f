"""Check gir on seeded random graphs against TensorFlow, ONNX Runtime and LiteRT, and shrink each one that fails.

python scripts/try_random_graphs.py onnx --count 1000
python scripts/try_random_graphs.py onnx --checks tflite
python scripts/try_random_graphs.py tf --first 123 --count 1 --keep failures/
"""

import argparse
import os
import sys
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

os.environ.update(GIR_STRICT="1", TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")
sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))

import isolation
import numpy as np
from random_graphs import generator, trials

import gir
from gir.passes.manager import registry


def describe(format: str, seed: int, check: str, folder: Path | None) -> str:
    part = trials.shrink(format, seed, check)
    case = generator.generate(format, seed, **part)
    failure = trials.trial(format, seed, checks=[check], **part)
    options = trials.options_for(case, format, seed)
    model = gir.load(case.message)
    text = f"{failure and failure.message.strip()}\n{trials.blame(case, options, check)}\n{options} {model.opsets}"
    if folder:
        stem = folder / f"{format}_{seed}"
        gir.save(model, stem.with_suffix(".onnx" if format == "onnx" else ".pb"))
        for sample, feeds in enumerate(case.feeds):
            np.savez(f"{stem}_{sample}.npz", **feeds)
        stem.with_suffix(".txt").write_text(f"{text}\n{model}\n")
    return text if folder else f"{text}\n{model}"


def attempt(args: argparse.Namespace, seed: int) -> tuple[trials.Tally, str | None]:
    warnings.simplefilter("ignore", gir.Note)
    tally = trials.Tally(Counter(), Counter())
    failure = trials.trial(args.format, seed, tally, checks=args.checks)
    return tally, failure and f"fails {failure.check}\n{describe(args.format, seed, failure.check, args.keep)}"


def runs_unchanged(format: str, seed: int) -> bool:
    trials.Judge(generator.generate(format, seed)).survives_its_own_runtime()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("format", choices=("onnx", "tf"))
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--checks", nargs="+", choices=trials.CHECKS, default=list(trials.CHECKS))
    parser.add_argument("--keep", type=Path, help="a folder for the graphs that fail, and their inputs")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    tally, failures = trials.Tally(Counter(), Counter()), 0
    seeds = range(args.first, args.first + args.count)
    for seed, outcome in isolation.each(partial(attempt, args), seeds, args.jobs):
        if outcome is None and not dict(isolation.each(partial(runs_unchanged, args.format), [seed]))[seed]:
            tally.refused["the original crashes its runtime"] += 1
            continue
        its_tally, complaint = outcome or (trials.Tally(Counter(), Counter()), "kills its process")
        for total, counts in zip(tally, its_tally, strict=True):
            total.update(counts)
        if complaint:
            failures += 1
            print(f"== {args.format} {seed} {complaint}", flush=True)
    rules = [rule.name for rules in registry.default_rule_sets() for rule in rules.rules]
    print("refused:", dict(tally.refused.most_common(20)))
    print("never fired:", *(name for name in rules if not tally.fired[name]))
    print(f"{args.count} graphs, {failures} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
