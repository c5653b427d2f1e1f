"""Run all of ONNX's node tests through gir: round trip, constant folding, and conversion to TensorFlow and TFLite.

python scripts/try_node_tests.py
python scripts/try_node_tests.py --checks convert --only resize
"""

import argparse
import os
import sys
from collections import Counter
from pathlib import Path

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")
sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))

import node_tests


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checks", nargs="+", choices=node_tests.CHECKS, default=list(node_tests.CHECKS))
    parser.add_argument("--only", default="", help="just the tests whose names contain this")
    parser.add_argument("--reasons", type=int, default=15, help="how many of the commonest refusals to list")
    args = parser.parse_args()
    cases = [case for case in node_tests.cases() if args.only in case.name]
    wrong = 0
    for check in args.checks:
        plain, expanded = Counter[str](), Counter[str]()
        for case in cases:
            try:
                outcome = node_tests.CHECKS[check](case)
            except Exception as error:
                outcome, wrong = "wrong", wrong + 1
                print(f"WRONG {check} {case.name}: {type(error).__name__} {' '.join(str(error).split())[:240]}")
            (expanded if "_expanded" in case.name else plain)[outcome] += 1
        for label, counts in (("", plain), (" (_expanded)", expanded)):
            total, right, bad = counts.total(), counts.pop(node_tests.RIGHT, 0), counts.pop("wrong", 0)
            print(f"{check}{label}: {right} of {total} right, {counts.total()} declined, {bad} wrong")
        for reason, count in plain.most_common(args.reasons):
            print(f"  {count:4} {reason[:150]}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
