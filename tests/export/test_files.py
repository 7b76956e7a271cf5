"""The stored format: what must go on loading, and what must be refused."""

import json
import os
import random
import re
import struct

import numpy
import pytest
import safetensors
import torch

import fastexec
from fastexec.standalone import native, writing
from fastexec.standalone.program import Program
from tests.export import fuzz, version_1, version_1_layers
from tests.native import instruction_sets
from tests.processes import run, run_code

DATA = fuzz.VERSION_1.read_bytes()
LAYERS = fuzz.VERSION_1.with_stem("version_1_layers")
STORED = {fuzz.VERSION_1: version_1.Model, LAYERS: version_1_layers.Model}


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_a_file_of_version_1_runs_on_each_instruction_set(path, instruction_set, monkeypatch):
    monkeypatch.setattr(native, "instruction_set", lambda: instruction_set)
    program, model = fastexec.load(path), STORED[path]()
    assert not program.torch_operators
    for args in version_1.CALLS:
        torch.testing.assert_close(program(*args), model(*args), rtol=1e-3, atol=1e-4)


def test_the_stored_file_of_layers_has_their_kernels():
    assert all(f'"{name}"'.encode() in LAYERS.read_bytes() for name in version_1_layers.KERNELS)


def test_it_loads_and_runs_without_torch(tmp_path):
    model = torch.nn.Linear(3, 2)
    fastexec.export(model, [(torch.ones(3),)]).save(tmp_path / "file")
    done = run_code(f"""
        import os, sys, numpy, fastexec
        program = fastexec.load({str(tmp_path / "file")!r})
        os.truncate({str(tmp_path / "file")!r}, 0)
        print(program(numpy.ones(3, "float32")).tolist())
        assert not {{"torch", "thunder", "sympy"}} & sys.modules.keys()
        assert "libtorch" not in open("/proc/self/maps").read()
    """)
    assert json.loads(done.stdout) == pytest.approx(model(torch.ones(3)).tolist(), abs=1e-6)


def test_a_forked_child_can_call_and_free_a_program_with_threads(tmp_path):
    fastexec.export(torch.nn.Linear(256, 256), [(torch.ones(256, 256),)]).save(tmp_path / "file")
    run_code(f"""
        import os, numpy, fastexec
        program, x = fastexec.load({str(tmp_path / "file")!r}, threads=2), numpy.ones((256, 256), "float32")
        expected = program(x)
        if os.fork() == 0:
            is_right = numpy.array_equal(program(x), expected)
            del program
            os._exit(not is_right)
        assert os.wait()[1] == 0
    """)


def test_safetensors_reads_the_weights(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 2))
    fastexec.export(model, [(torch.ones(3),)]).save(tmp_path / "file")
    with safetensors.safe_open(tmp_path / "file", "pt") as file:
        assert file.metadata() == {"format": "fastexec", "version": "1"}
        torch.testing.assert_close({name: file.get_tensor(name) for name in model.state_dict()}, model.state_dict())
    data = (tmp_path / "file").read_bytes()
    assert all(data.index(each.detach().numpy().tobytes()) % 64 == 0 for each in model.parameters())


@pytest.mark.parametrize(
    ("data", "expected"),
    [(b"", 0xEF46DB3751D8E999), (b"abc", 0x44BC2CF5AD770999), (bytes(range(111)), 0x666CC5E38345DE58)],
    ids=range(3),
)
def test_the_checksum_is_xxh64(data, expected):
    assert native.library().fastexec_internal_checksum(data, len(data)) == expected


def with_metadata(**changes):
    header = fuzz.parts_of(DATA)[0]
    return fuzz.with_header(DATA, header | {"__metadata__": header["__metadata__"] | changes})


def with_first_instruction(row):
    def change(interface, programs):
        programs["variants"][0]["program"]["instructions"].insert(0, row)
        interface["torch_operators"] = row[1:2]

    return fuzz.rewritten(DATA, change)


def aten_row(name, *arguments):
    return ["aten", name, "", list(arguments), [], [], False]


BAD_FILES = {
    "is cut short, or is no": lambda: b"",
    "is cut short: it has 100 bytes": lambda: DATA[:100],
    f"is cut short: it has {len(DATA) - 1} bytes, and should have {len(DATA)}": lambda: DATA[:-1],
    "is too long": lambda: DATA + b"\0",
    "is damaged: its checksum is wrong": lambda: DATA[:-20] + b"?" + DATA[-19:],
    "is damaged: its header is longer than the limit": lambda: struct.pack("<Q", 2**63) + DATA[8:],
    "is damaged: its JSON is nested too deeply": lambda: struct.pack("<Q", 99_999) + b'{"a":' + b"[" * 99_994,
    "is no exported program. Make one": lambda: b"PK\3\4" + bytes(100),
    "is no exported program": lambda: with_metadata(format="pt"),
    "has format version 2, and this fastexec reads up to version 1. Upgrade": lambda: with_metadata(version="2")[:-9],
    'needs the kernel "newer"': lambda: with_first_instruction(["kernel", "newer", [], [], [], [], None, ""]),
    "is damaged: a reference is out of range": lambda: with_first_instruction(["check", 10**6, 1, 0]),
    "is damaged: the operator from_file is not allowed": lambda: with_first_instruction(aten_row("from_file")),
    "is damaged: this torch has no operator __class__": lambda: with_first_instruction(aten_row("__class__")),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_named(tmp_path, message):
    (path := tmp_path / "model.fastexec").write_bytes(BAD_FILES[message]())
    with pytest.raises(fastexec.LoadError, match=re.escape(f"{path} {message}")):
        fastexec.load(path)


def test_any_cut_and_any_changed_bit_is_noticed(tmp_path):
    draw, path = random.Random(0), tmp_path / "file"
    for at in [*range(40), *range(len(DATA) - 10, len(DATA)), *draw.sample(range(len(DATA)), 200)]:
        for data in (DATA[:at], DATA[:at] + bytes([DATA[at] ^ 1 << draw.randrange(8)]) + DATA[at + 1 :]):
            path.write_bytes(data)
            with pytest.raises(fastexec.LoadError):
                fastexec.load(path)


def test_an_oversized_file_is_refused_unread(tmp_path):
    header = fuzz.parts_of(DATA)[0] | {"huge": {"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}}
    (path := tmp_path / "file").write_bytes(data := fuzz.with_header(DATA, header))
    os.truncate(path, 8 + struct.unpack_from("<Q", data)[0] + 2**40)  # which takes no room on the disk
    with pytest.raises(fastexec.LoadError, match="is too large: it has 1099"):
        fastexec.load(path, memory_limit=2**30)


def test_a_call_stays_within_the_memory_limit():
    program, (tokens, image) = fastexec.load(fuzz.VERSION_1, memory_limit=1 << 20), version_1.call(50_000, 0)
    with pytest.raises(ValueError, match="that the memory limit leaves"):
        program(tokens, image)
    assert program(tokens[:5], image)[0].shape == (5, 4)


def test_a_kernel_may_not_write_over_part_of_its_input():
    def change(interface, programs):
        program = programs["variants"][0]["program"]
        _, _, (out,), (x,), *_ = next(row for row in program["instructions"] if row[1] == "mean_pool")
        program["windows"][out][0] = program["windows"][x][0]

    with pytest.raises(RuntimeError, match="the operands of a kernel overlap"):
        Program("the copy", fuzz.rewritten(DATA, change))(*version_1.EXAMPLES[0])


def test_what_is_no_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(fastexec.LoadError, match="is not a regular file"):
            fastexec.load(path)
        with pytest.raises(OSError, match="a regular file"):
            fastexec.load(fuzz.VERSION_1).save(path)
    with pytest.raises(FileNotFoundError):
        fastexec.load(tmp_path / "missing")


def test_saving_is_atomic(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    program, path = fastexec.load(fuzz.VERSION_1), tmp_path / "file"
    path.write_bytes(b"old")
    path.chmod(0o600)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"No space left on device: '{path}'"):
        patch.setattr(writing.os, "fsync", full)
        program.save(path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]
    program(numpy.arange(3), numpy.zeros((1, 2, 6, 6), "uint8"))
    program.save(path)
    assert path.read_bytes() == DATA and path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_fuzzing(path):
    """In a process of its own, so that a crash is only this test's failure."""
    outcomes = json.loads(run("-m", "tests.export.fuzz", 400, 0, path).stdout)
    assert len(outcomes) == 3 and min(outcomes.values()) > 50
