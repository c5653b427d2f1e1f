"""Damage model files at random, and report whatever ends in anything but a result or a refusal.

Runs under a cap on memory, and on the time for each attempt, so it needs a Unix.
"""

import argparse
import contextlib
import random
import resource
import signal
import sys
import time
import traceback
from pathlib import Path

import gir
from gir import storage, wire

MEMORY_CAP = 2 << 30
SECONDS_EACH = 10
EXTREMES = (0, 1, 2, 5, 127, 2**16, 2**31 - 1, 2**40, 2**63 - 1, 2**63, 2**64 - 1, 2**64 - 2)


def damage_bytes(data: bytes, rng: random.Random) -> bytes:
    place = rng.randrange(len(data) + 1)
    return data[:place] + rng.randbytes(rng.choice((0, 1, 1, 2))) + data[place + rng.choice((0, 1, 1, 4, len(data))) :]


def damage_records(data: bytes, rng: random.Random) -> bytes:
    """Change one record somewhere inside, keeping the lengths around it right, so that the damage gets further."""
    try:
        records = [(number, kind, storage.read(payload)) for number, kind, payload in wire.records(data)]
    except gir.GirError:
        records = []
    if not records:
        return damage_bytes(data, rng)
    place = rng.choices(range(len(records)), [min(len(payload), 200) + 4 for _, _, payload in records])[0]
    number, kind, payload = records[place]
    if rng.random() < 0.12:
        twins = [record for record in records if record[0] == number]
        records[place : place + 1] = rng.choice(([], [records[place]] * 2, [rng.choice(twins)]))
    elif kind == wire.VARINT:
        records[place] = number, kind, wire.varint(rng.choice(EXTREMES))
    else:
        records[place] = (
            number,
            kind,
            damage_records(payload, rng) if kind == wire.LENGTH else rng.randbytes(len(payload)),
        )
    return b"".join(storage.read(wire.record(*record)) for record in records)


def attempt(data: bytes) -> None:
    model = gir.load(data)
    gir.to_bytes(model)
    gir.optimize(model)
    gir.to_bytes(model)
    gir.to_bytes(model, "graphdef" if model.dialect.name == "onnx" else "onnx")


def time_out(*_: object) -> None:
    raise TimeoutError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="small binary model files")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    signal.signal(signal.SIGALRM, time_out)
    rng, sources = random.Random(options.seed), [path.read_bytes() for path in options.models]
    faults: set[tuple[str, int | None]] = set()
    attempts, deadline = 0, time.monotonic() + options.seconds
    while time.monotonic() < deadline:
        data, attempts = rng.choice(sources), attempts + 1
        for _ in range(rng.randint(1, 3)):
            data = (damage_bytes if rng.random() < 0.2 else damage_records)(data, rng)
        signal.alarm(SECONDS_EACH)
        try:
            with contextlib.suppress(gir.GirError):
                attempt(data)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            if (site := (frames[-1].filename, frames[-1].lineno)) not in faults:
                faults.add(site)
                places = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[:-5:-1])
                print(f"attempt {attempts}: {error!r:.150} at {places}", flush=True)
    signal.alarm(0)
    print(f"{attempts} attempts, {len(faults)} kinds of fault")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
