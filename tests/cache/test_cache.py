"""Programs in memory and on disk."""

import base64
import errno
import json
import logging
import os
import re
import shutil
import tempfile
import zlib

import pytest
import torch
from torch.testing import assert_close

import fastexec
from fastexec.cache import disk, keys, memory
from fastexec.codegen import program
from fastexec.thunder.fusion import regions_in
from tests.processes import run_code

import thunder


@pytest.fixture
def own_stored_traces():
    """Each test here has a folder of its own, which its child processes share."""


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTEXEC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(disk, "_warned", False)
    memory.entries.clear()
    return tmp_path / "cache" / "regions"


def origin(factor=2.0, size=4, compile=True, **options):
    """Of the program of a newly jitted function, which must be right. Its hash keeps its trace off the disk."""
    jitted, x = fastexec.jit(lambda x: x.abs() * (hash(""), factor)[1], compile=compile, **options), torch.randn(size)
    assert_close(jitted(x), x.abs() * factor, rtol=0, atol=0)
    (region,) = regions_in(thunder.last_traces(jitted)[-1:])
    assert region.program.calls == 1
    return region.program.origin


def after_restart(**options):
    memory.entries.clear()
    return origin(**options)


def test_a_hit_skips_the_passes(monkeypatch):
    assert origin() == "built"
    monkeypatch.setattr(program, "optimised", None)
    assert (origin(), after_restart()) == ("memory", "disk")


def test_what_decides_a_program_is_in_its_key():
    assert [origin(), origin(factor=3.0), origin(size=5), origin(compile=False)] == ["built"] * 4
    assert [origin(factor=0.0), origin(factor=-0.0)] == ["built"] * 2


SERVICE = """
import torch

def serve(lengths):
    torch.compiler.reset()
    def fn(x):
        return (x.abs() * 3).t(), x[1:, ...].T
    compiled = torch.compile(fn, backend="fastexec_compile")
    for x in (torch.randn(length, 4) for length in lengths):
        assert all(map(torch.equal, compiled(x), fn(x)))
    return compiled
"""


def test_no_path_is_in_a_key_or_an_entry(entries, caplog):
    exec(SERVICE, service := {"__name__": __name__})
    with caplog.at_level(logging.DEBUG, "fastexec"):
        origin(), service["serve"]((3, 5))
    texts = [each.getMessage() for each in caplog.records if each.msg.startswith("region cache key")]
    for payload in (each.read_bytes().partition(b"\n")[2] for each in entries.iterdir()):
        entry = json.loads(zlib.decompress(payload))
        sizes = [row.pop(2) for row in entry.get("rows", ()) if row[0] == "sizes"]
        programs = [base64.b64decode(text) for text in (entry.pop("program", None), *sizes) if text]
        texts += [str(entry), *(zlib.decompress(each).decode() for each in programs)]
    assert sum("'rows'" in each for each in texts) == 2
    assert [each for each in texts if re.search(r"/\w", each)] == []


def test_a_restart_elsewhere_from_a_read_only_cache(entries, tmp_path):
    """The cache, the package and the thread count all differ. Permissions would not stop root, so a hook does."""
    exec(SERVICE, service := {"__name__": __name__})
    origin(), service["serve"]((3, 5))
    moved = shutil.move(entries.parent, tmp_path / "mounted")
    (tmp_path / "fastexec").symlink_to(fastexec.__path__[0])
    (tmp_path / "service.py").write_text(SERVICE)
    code = """
        import errno, os, subprocess, sys, warnings, fastexec, service, torch

        def read_only(event, args):
            writes = args[2] & (os.O_WRONLY | os.O_RDWR) if event == "open" else event in ("os.mkdir", "os.utime")
            if writes and "mounted" in str(args[0]):
                raise OSError(errno.EROFS, "read-only")

        sys.addaudithook(read_only)
        torch.set_num_threads(2)
        assert os.path.dirname(fastexec.__path__[0]) == os.getcwd()
        warnings.filterwarnings("error", "fastexec")
        compiled = service.serve((3, 9, 7))
        assert "thunder" not in sys.modules
        # What is new is recorded, in whichever modes the call has.
        with torch.inference_mode(), warnings.catch_warnings(record=True, action="always") as said:
            new = torch.compile(lambda x: x + 1, backend="fastexec_compile")
            assert new(torch.ones(1)).item() == 2
        assert sum("cannot write" in str(each.message) for each in said) == 1
        import thunder
        subprocess.Popen = None
        jitted = thunder.jit(lambda x: x.abs() * 2.0, executors=["fastexec_compile"])
        assert jitted(torch.ones(4)).tolist() == [2] * 4
        print(*map(fastexec.explain, (compiled, new, jitted)))
    """
    said = run_code(code, cwd=tmp_path, FASTEXEC_CACHE_DIR=str(moved)).stdout
    assert re.findall(r"calls: (\d+) natively", said) == ["3", "1", "1"]
    assert re.findall(r"traces from the disk cache: (\d+)", said) == ["2"]
    assert "program, from the disk cache" in said.partition("<lambda>")[2]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-5],
        lambda content: content[:-5] + bytes(5),
        lambda content: content.replace(b"fastexec 2 ", b"fastexec 1 "),
        lambda content: content[:11] + b"0" * 8 + content[19:],
    ],
    ids=["empty", "cut short", "overwritten", "version 1", "another key"],
)
def test_a_damaged_or_foreign_entry_is_built_again(entries, damage):
    origin()
    (entry,) = entries.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert (after_restart(), after_restart()) == ("built", "disk")


@pytest.mark.parametrize(
    "payload", [b"no zlib", zlib.compress(b"[1"), zlib.compress(json.dumps({"sizes": 1}).encode())]
)
def test_an_intact_entry_that_is_no_program_is_built_again(entries, payload):
    origin()
    disk.write(next(entries.iterdir()).stem, payload)
    assert (after_restart(), after_restart()) == ("built", "disk")


@pytest.mark.skipif(torch.__version__ < "2.10", reason="torch.compile itself needs the user's name")
def test_a_user_without_a_home_or_a_name_gets_a_temporary_cache_on_every_route(tmp_path):
    code = """
        import os, pwd, warnings

        def unknown(uid):
            raise KeyError(uid)

        pwd.getpwuid = unknown
        for name in ("HOME", "USER", "USERNAME", "LOGNAME", "LNAME", "XDG_CACHE_HOME", "FASTEXEC_CACHE_DIR"):
            os.environ.pop(name, None)
        os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
        import fastexec, thunder, torch

        warnings.filterwarnings("error", "fastexec")
        routes = [fastexec.jit(compile=each) for each in (False, True)]
        routes += [torch.compile(backend=each) for each in ("fastexec", "fastexec_compile")]
        routes.append(lambda fn: thunder.dynamo.thunderfx(fn, executors=["fastexec"]))
        for route in routes:
            jitted = route(lambda x: x.abs() * 3)
            assert jitted(-torch.ones(2)).tolist() == [3, 3]
            assert "calls: 1 natively" in fastexec.explain(jitted)
    """
    run_code(code, TMPDIR=str(tmp_path))
    assert list(tmp_path.glob("fastexec-*/regions/*.region"))


def test_the_cache_is_private(entries):
    origin()
    assert [each.stat().st_mode & 0o077 for each in (entries, *entries.iterdir())] == [0, 0]
    entries.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="others may write"):
        assert after_restart() == "built"


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_read_only_or_full_disk_warns_once_and_still_serves(monkeypatch, code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    origin()
    monkeypatch.setattr(tempfile, "mkstemp", fail)
    monkeypatch.setattr(os, "utime", fail)
    assert after_restart() == "disk"
    with pytest.warns(RuntimeWarning, match="cannot write") as caught:
        assert [origin(size=5), origin(size=6)] == ["built"] * 2
    assert len(caught) == 1


def test_the_least_recently_used_entries_are_evicted(entries, monkeypatch):
    monkeypatch.setenv("FASTEXEC_CACHE_SIZE_MB", str(3500 / 2**20))
    for age, key in enumerate("abc"):
        disk.write(key, bytes(1000))
        os.utime(entries / f"{key}.region", (age, age))
    assert disk.read("a") == bytes(1000)
    disk.write("d", bytes(1000))
    assert sorted(each.stem for each in entries.iterdir()) == ["a", "c", "d"]


def test_the_cache_can_be_turned_off(entries, monkeypatch):
    origin(fastexec_disk_cache=False)
    monkeypatch.setenv("FASTEXEC_CACHE_SIZE_MB", "0")
    assert (after_restart(), entries.exists()) == ("built", False)


def test_a_bad_limit_warns_and_the_default_holds(monkeypatch):
    monkeypatch.setenv("FASTEXEC_CACHE_SIZE_MB", "lots")
    with pytest.warns(RuntimeWarning, match="not a number of megabytes"):
        assert (origin(), after_restart()) == ("built", "disk")


def test_debug_lines_are_made_only_for_debug_logging(monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(keys, "debug_lines", None)
        origin()
    with caplog.at_level(logging.DEBUG, "fastexec"):
        origin(size=5), origin(size=5, compile=False)
    assert "what differed: policy[0]: exact" in caplog.text
