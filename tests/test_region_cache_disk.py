"""The region cache on disk gives right results whatever happens to its files, with one warning at most."""

import errno
import os
import shutil
import signal
import stat
import tempfile
import uuid
import warnings
from pathlib import Path

import pytest
import torch

from fastexec.compat import inductor_build
from fastexec.compiler import CompileError, compile_region, disk, toolchain
from fastexec.compiler.compiled import clear_memory_cache
from tests import compiler_harness
from tests.compiler_harness import decline, output_of, region_of, start_python

pytestmark = pytest.mark.filterwarnings("error:fastexec")

# Native runs, a library call, a constant and a mutation: every part of an entry.
PRINT_ORIGIN = """
region = region_of("x", "x.add_(1)", "return ((x * two).sort()[0] + {},)", bumps=((0, 1),), two=torch.tensor(2.0))
x = torch.tensor([3.0, 1.0])
compiled = compile_region(region, [x], native={})
assert compiled.bind(decline, single=True)(x).tolist() == [4 + {}, 8 + {}]
assert (x.tolist(), x._version) == ([4, 2], 1)
assert is_linked(compiled) == {}
print(compiled.origin)
"""


def script(addend=1, native=True):
    return PRINT_ORIGIN.format(addend, native, addend, addend, native)


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    """The directory of an empty cache, in a process that has not warned."""
    monkeypatch.setenv("FASTEXEC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FASTEXEC_CACHE_SIZE_MB", raising=False)
    monkeypatch.setattr(disk, "_warned", False)
    return tmp_path / "cache" / "regions"


def origin(addend=1, **options):
    """Compile a region as if after a restart, check it, and return where it came from."""
    clear_memory_cache()
    compiled = compile_region(region_of("x", f"return (x + {addend},)"), [torch.ones(3)], **options)
    assert compiled.bind(decline, single=True)(torch.ones(3)).tolist() == [1 + addend] * 3
    return compiled.origin


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(warning.message) for warning in caught if "fastexec" in str(warning.message)]


def truncate(path):
    """Cut a file short as a new file, since this process may have the old one mapped."""
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(content[: len(content) // 2])


def test_four_processes_fill_the_cache_and_a_restart_skips_the_compiler(entries):
    fresh = script(addend=uuid.uuid4().int % 2**20)  # so that they also race to build the library
    origins = [output_of(process) for process in [start_python(fresh) for _ in range(4)]]
    assert "compiled" in origins
    assert [path.suffix for path in entries.iterdir()] == [".region"]
    heavy = "print([name for name in ('torch._inductor.graph', 'torch._inductor.codecache') if name in sys.modules])"
    assert output_of(start_python(fresh + heavy)) == "disk\n[]"


def test_a_process_killed_while_writing(entries):
    killed = start_python("""
        import signal
        from fastexec.compiler import disk
        os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
        disk.write("key", "data")
    """)
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    (partial,) = entries.iterdir()
    assert disk.read("key") is None
    os.utime(partial, (0, 0))
    assert [origin(), origin()] == ["compiled", "disk"]
    assert not partial.exists()


@pytest.mark.parametrize("native", [True, False])
def test_a_hit_skips_tracing_and_lowering(native, monkeypatch):
    assert origin(native=native) == "compiled"
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: pytest.fail("the region was traced"))
    assert origin(native=native) == "disk"


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-9], lambda data: b"", lambda data: data[:-20] + bytes([data[-20] ^ 1]) + data[-19:]],
    ids=["truncated", "empty", "one bit"],
)
def test_a_damaged_entry_is_replaced(entries, damage):
    origin()
    (entry,) = entries.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [origin(), origin()] == ["compiled", "disk"]


def test_an_entry_serves_only_its_own_format_and_key(entries, monkeypatch):
    disk.write("key", [1])
    shutil.copy(entries / "key.region", entries / "other.region")
    assert (disk.read("key"), disk.read("other")) == ([1], None)
    monkeypatch.setattr(disk, "FORMAT", disk.FORMAT + 1)
    assert disk.read("key") is None


@pytest.mark.parametrize("damage", ["wiped", "truncated", "unfinished"])
def test_a_lost_library_is_built_again_without_tracing(damage, tmp_path, monkeypatch):
    origin()  # the toolchain and the runtime stay in the usual place
    artifacts = tmp_path / "inductor"
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(artifacts))
    origin(2)
    (library,) = artifacts.glob("*/*.main.so")
    if damage == "wiped":
        shutil.rmtree(artifacts)
    else:
        truncate(library)
    if damage == "unfinished":  # as a process leaves it that is killed while linking
        shutil.rmtree(artifacts / "fastexec")
    assert origin(2) == "disk"


def test_truncated_kernels_of_a_wrapper_are_built_again(tmp_path, monkeypatch):
    origin()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    addend = uuid.uuid4().int % 2**20  # so that Inductor does not have the kernel in memory
    exec(script(addend, native=False), vars(compiler_harness).copy())
    libraries = list(tmp_path.glob("inductor/*/*.main.so"))
    assert libraries
    for library in libraries:
        truncate(library)
    assert output_of(start_python(script(addend, native=False))) == "disk"


def test_a_damaged_precompiled_header_is_dropped(tmp_path, monkeypatch):
    origin()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    header = tmp_path / "prefix.h"
    damaged = tmp_path / "prefix.h.gch"
    damaged.touch()
    plan_build = inductor_build.plan_build

    def with_that_header(source, flags, *, precompiled):
        if precompiled:
            raise RuntimeError(f"g++ -include {header}\n<command-line>: fatal error: cannot read PCH file")
        return plan_build(source, flags, precompiled=False)

    monkeypatch.setattr(inductor_build, "plan_build", with_that_header)
    assert Path(toolchain.build_library("", (), precompiled=True)).exists()
    assert not damaged.exists()


def test_the_slower_code_after_a_failed_build_is_not_stored(entries, monkeypatch):
    def fail(*args, **kwargs):
        raise CompileError("the compiler was killed")

    monkeypatch.setattr(toolchain, "build_library", fail)
    assert origin() == "compiled"
    clear_memory_cache()
    assert not entries.exists()


def test_the_cache_is_private(entries):
    origin()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (entries, *entries.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize("exposure", ["writable by others", "another owner"])
def test_a_cache_that_others_control_is_not_used(entries, monkeypatch, exposure):
    disk.write("key", [1])
    if exposure == "another owner":
        monkeypatch.setattr(os, "geteuid", lambda: entries.stat().st_uid + 1)
    else:
        entries.chmod(0o777)
    results = []
    assert len(warnings_of(lambda: results.extend([disk.read("key"), disk.write("other", [2])]))) == 1
    assert results == [None, None]
    assert [path.name for path in entries.iterdir()] == ["key.region"]


@pytest.mark.parametrize(
    ("owner", "function", "code"), [(tempfile, "mkstemp", errno.EROFS), (os, "fdopen", errno.ENOSPC)]
)
def test_a_read_only_or_full_disk_warns_once_and_still_serves(entries, monkeypatch, owner, function, code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    def write_and_fail(key, data):
        with monkeypatch.context() as patch:
            patch.setattr(owner, function, fail)
            write(key, data)

    origin()
    write = disk.write
    monkeypatch.setattr(disk, "write", write_and_fail)
    origins = []
    (message,) = warnings_of(lambda: origins.extend([origin(2), origin(2), origin()]))
    assert os.strerror(code) in message
    assert origins == ["compiled", "compiled", "disk"]
    assert len(list(entries.iterdir())) == 1


def test_a_cache_directory_that_is_a_file_warns_once(entries):
    entries.parent.write_text("")
    assert len(warnings_of(lambda: [origin(), origin()])) == 1


def test_the_least_recently_used_entries_are_evicted(entries, monkeypatch):
    monkeypatch.setenv("FASTEXEC_CACHE_SIZE_MB", str(4000 / 2**20))
    for age, key in enumerate("abc"):
        disk.write(key, os.urandom(1000).hex())
        os.utime(entries / f"{key}.region", (age, age))
    (entries / "notes.txt").write_text("not an entry")
    assert disk.read("a")
    disk.write("d", os.urandom(1000).hex())
    disk.write("too large", os.urandom(5000).hex())
    assert sorted(path.stem for path in entries.iterdir()) == ["a", "c", "d", "notes"]


def test_the_cache_can_be_turned_off(entries, monkeypatch):
    assert origin(disk_cache=False) == "compiled"
    monkeypatch.setenv("FASTEXEC_CACHE_SIZE_MB", "0")
    assert origin() == "compiled"
    assert not entries.parent.exists()
    monkeypatch.delenv("FASTEXEC_CACHE_SIZE_MB")
    origin()
    assert origin(disk_cache=False) == "compiled"
    monkeypatch.setenv("FASTEXEC_CACHE_SIZE_MB", "0")
    assert origin() == "compiled"


@pytest.mark.parametrize("limit", ["large", "-1", "nan"])
def test_a_bad_limit_warns_once_and_the_default_holds(monkeypatch, limit):
    monkeypatch.setenv("FASTEXEC_CACHE_SIZE_MB", limit)
    (message,) = warnings_of(lambda: [disk.write("key", [1]), disk.write("other", [2])])
    assert "FASTEXEC_CACHE_SIZE_MB" in message
    assert disk.read("key") == [1]


def test_the_default_directory_is_the_users(tmp_path, monkeypatch):
    monkeypatch.delenv("FASTEXEC_CACHE_DIR")
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: str(tmp_path / name))
    disk.write("key", [1])
    assert (tmp_path / "fastexec" / "regions" / "key.region").exists()
