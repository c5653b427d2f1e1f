"""Damage models, checkpoints or scripts at random, and report what ends in anything but a result or a refusal.

Runs under a cap on memory, and on the time for each attempt, so it needs a Unix.
"""

import argparse
import contextlib
import inspect
import random
import resource
import shutil
import signal
import struct
import sys
import tempfile
import time
import traceback
from functools import cache
from pathlib import Path

import gir
from gir.dialects.tf.format.checkpoint import checksum
from gir.io import storage, wire
from gir.passes.manager import registry, script

MEMORY_CAP = 2 << 30
SECONDS_EACH = 10
EXTREMES = (0, 1, 2, 5, 127, 2**16, 2**31 - 1, 2**40, 2**63 - 1, 2**63, 2**64 - 1, 2**64 - 2)
VALUES = ("1", "-1", "0.5", "1e999", "nan", "true", "float", "x:0", '"1,-1,3"', '""', "9" * 5000, "²", "~", "a/b")
NOISE = ("", *"()=,\"'\\\n\r\t \0é\ufeff", "(" * 1000)
PASSES = list(registry.all_passes().values())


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


def damage_words(data: bytes, rng: random.Random) -> bytes:
    """Change one small number of a FlatBuffer, such as an index or a size, and leave all else in its place."""
    places = (rng.randrange(max(len(data) // 4, 1)) * 4 for _ in range(50))
    place = next((at for at in places if not any(data[at + 2 : at + 4])), 0)
    word = rng.choice((*EXTREMES, *range(12))) & 0xFFFFFFFF
    noise = word.to_bytes(4, "little") if rng.random() < 0.7 else rng.randbytes(1)
    return data[:place] + noise + data[place + len(noise) :]


def try_model(path: Path, rng: random.Random) -> None:
    data = path.read_bytes()
    damage = damage_words if path.suffix == ".tflite" else damage_records
    for _ in range(rng.randint(1, 3)):
        data = (damage_bytes if rng.random() < 0.2 else damage)(data, rng)
    model = gir.load(data)
    gir.to_bytes(model)
    gir.optimize(model)
    gir.to_bytes(model)
    gir.to_bytes(model, "graphdef" if model.dialect.name == "onnx" else "onnx")


def try_checkpoint(table: Path, rng: random.Random) -> None:
    """Damage a checkpoint's table. Mostly its first block, under a right checksum, so that the damage gets further."""
    data = bytearray(table.read_bytes())
    end = first_block_size(table)
    for _ in range(rng.randint(1, 3)):
        place = rng.randrange(end if rng.random() < 0.9 else len(data))
        noise = rng.choice((rng.randbytes(1), rng.randbytes(3), wire.varint(rng.choice(EXTREMES))))
        data[place : place + len(noise)] = noise
    struct.pack_into("<I", data, end + 1, checksum(bytes(data[: end + 1])))
    with tempfile.TemporaryDirectory() as folder:
        for shard in table.parent.glob(f"{table.stem}.data-*"):
            shutil.copy(shard, folder)
        Path(folder, table.name).write_bytes(data)
        for tensor in gir.open_checkpoint(Path(folder, table.name)).values():
            tensor.numpy()


@cache
def first_block_size(table: Path) -> int:
    data = table.read_bytes()
    return next(
        end for end in range(len(data)) if struct.pack("<I", checksum(data[: end + 1])) == data[end + 1 : end + 5]
    )


def try_script(_: Path, rng: random.Random) -> None:
    calls = []
    for entry in rng.sample(PASSES, rng.randint(1, 3)):
        names = [*list(inspect.signature(entry.function).parameters)[1:], "ignore_errors"]
        given = (f"{name}={rng.choice(VALUES)}" for name in rng.choices(names, k=rng.randrange(4)))
        calls.append(f"{entry.name}({', '.join(given)})")
    text = rng.choice((" ", "\r\n", " \\\n", ",")).join(calls)
    for _damage in range(rng.randrange(4)):
        place = rng.randrange(len(text) + 1)
        text = text[:place] + rng.choice(NOISE) + text[place + rng.randrange(2) :]
    script.parse(text)


def time_out(*_: object) -> None:
    raise TimeoutError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    attempts_by_kind = {"models": try_model, "checkpoints": try_checkpoint, "scripts": try_script}
    parser.add_argument("kind", choices=attempts_by_kind)
    parser.add_argument("files", nargs="*", type=Path, help="small binary models; or .index files and V1 checkpoints")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    signal.signal(signal.SIGALRM, time_out)
    rng = random.Random(options.seed)
    faults: set[tuple[str, int | None]] = set()
    attempts, deadline = 0, time.monotonic() + options.seconds
    while time.monotonic() < deadline:
        attempts += 1
        signal.alarm(SECONDS_EACH)
        try:
            with contextlib.suppress(gir.GirError):
                attempts_by_kind[options.kind](rng.choice(options.files or [Path()]), rng)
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
