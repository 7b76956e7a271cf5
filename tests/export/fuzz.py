"""Loads and runs changed copies of an exported file. Each must work or raise an ordinary error. It needs no torch.

python -m tests.export.fuzz [ROUNDS [SEED [FILE]]]

The file must take the arguments of the model in version_1.py, whose stored export is the default.
"""

import json
import os
import random
import struct
import sys
from collections import Counter
from pathlib import Path

import numpy

import fastexec
from fastexec.standalone import writing
from fastexec.standalone.program import Program

VERSION_1 = Path(__file__).parent.parent / "data" / "version_1.fastexec"
EDGES = (
    0,
    1,
    -1,
    2,
    3,
    7,
    8,
    9,
    64,
    255,
    1000,
    2**16,
    2**20,
    2**31,
    2**32 + 1,
    2**47,
    2**62,
    2**63 - 1,
    -(2**63),
    2**64,
)
OTHERS = (None, True, False, 0.5, float("nan"), float("inf"), "", "x", [], [[]], {})


def parts_of(data):
    """The header of a file, and the bytes of each tensor."""
    first = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:first])
    offsets = {name: each["data_offsets"] for name, each in header.items() if name != "__metadata__"}
    return header, {name: data[first + begin : first + end] for name, (begin, end) in offsets.items()}


def with_header(data, header):
    text = json.dumps(header).encode()
    changed = bytearray(struct.pack("<Q", len(text)) + text + data[8 + struct.unpack_from("<Q", data)[0] :])
    writing.seal(changed)
    return changed


def rewritten(data, change):
    """A whole file, in which `change(interface, programs)` has had its way."""
    tensors = parts_of(data)[1]
    documents = [json.loads(tensors[name]) for name in (writing.INTERFACE, writing.PROGRAMS)]
    change(*documents)
    weights = {name: each for name, each in tensors.items() if not name.startswith("fastexec.")}
    return writing.file_of(
        *documents, {name: writing.Tensor("uint8", [len(each)], each) for name, each in weights.items()}
    )


def places_in(document):
    found, pending = [], [document]
    while pending:
        container = pending.pop()
        for key in container if isinstance(container, dict) else range(len(container)):
            found.append((container, key))
            if isinstance(container[key], (list, dict)):
                pending.append(container[key])
    return found


def mutate(document, draw):
    """Most changes keep a value's kind, so that they get past the loader to the planner and the kernels."""
    places = places_in(document)
    for container, key in draw.sample(places, min(len(places), draw.choice((1, 1, 2, 4)))):
        if isinstance(container, list) and key >= len(container):
            continue
        old, chance = container[key], draw.random()
        alike = [
            each for each in draw.choices(places, k=40) if _is_there(*each) and type(each[0][each[1]]) is type(old)
        ]
        if chance < 0.03:
            container[key] = json.loads(json.dumps(draw.choice(OTHERS)))
        elif type(old) is int and chance < 0.7:
            container[key] = draw.choice(EDGES) if chance < 0.3 else old + draw.choice((-2, -1, 1, 2))
        elif type(old) is list and old and chance < 0.7:
            draw.choice((old.pop, old.reverse, lambda old=old: old.append(old[0])))()
        elif alike:
            other, at = draw.choice(alike)
            container[key] = json.loads(json.dumps(other[at]))


def _is_there(container, key):
    return isinstance(container, dict) or key < len(container)


def changed_copy(data, draw):
    chance = draw.random()
    if chance < 0.1:
        changed = bytearray(data)
        for _ in range(draw.randint(1, 4)):
            at = draw.randrange(len(changed))
            changed[at : at + draw.choice((1, 1, 1, 9))] = draw.randbytes(1)
        writing.seal(changed)
        return changed
    if chance < 0.15:
        header = parts_of(data)[0]
        mutate(header, draw)
        return with_header(data, header)

    def change(interface, programs):
        variant = draw.choice(programs["variants"])
        part = variant["program"][draw.choice(("sizes", "windows", "instructions"))]
        mutate(interface if chance < 0.2 else programs if chance < 0.3 else part, draw)

    return rewritten(data, change)


def outcome_of(changed, draw):
    try:
        program = Program("the copy", changed, threads=draw.choice((1, 1, 2)), memory_limit=8 << 20)
    except fastexec.LoadError as error:
        assert str(error).startswith("the copy ")
        return "refused at the load"
    outcome = "ran"
    for length, first in ((1, 0), (1, 9), (4, 0), (7, 9)):
        try:
            program((numpy.arange(length) + first) % 10, numpy.arange(72, dtype="uint8").reshape(1, 2, 6, 6))
        except (ValueError, TypeError, IndexError, RuntimeError):
            outcome = "refused at a call"
    return outcome


def fuzz(rounds=10_000, seed=0, file=VERSION_1):
    data, outcomes = Path(file).read_bytes(), Counter()
    for turn in range(seed * rounds, (seed + 1) * rounds):
        os.write(2, f"\r{turn}".encode())  # after a crash, `fuzz 1 TURN` repeats it
        draw = random.Random(turn)
        outcomes[outcome_of(changed_copy(data, draw), draw)] += 1
    return outcomes


if __name__ == "__main__":
    print(json.dumps(fuzz(*map(int, sys.argv[1:3]), *sys.argv[3:])))
