"""How the native library is found and built, on a part that takes a moment."""

import ctypes
import dataclasses
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils import cpp_extension

from fastexec.compat import torch_abi
from fastexec.errors import CompileError
from fastexec.runtime import build
from tests.processes import ROOT


@pytest.fixture
def part(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "BUILT", tmp_path / "built")
    monkeypatch.setenv("FASTEXEC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "one.cpp").write_text('extern "C" __attribute__((visibility("default"))) int one() { return 1; }')
    return build.Part("one", tmp_path, (), uses_torch=True)


def make_read_only(monkeypatch, *folders):
    """Permissions would not stop the superuser, who may be running the tests."""
    access = os.access
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    monkeypatch.setattr(
        os, "access", lambda path, mode: not (mode & os.W_OK and path in folders) and access(path, mode)
    )


def test_it_is_built_once_with_a_word(part, capsys):
    with ThreadPoolExecutor(3) as workers:
        assert len(set(workers.map(build.path_of, [part] * 3))) == 1
    assert capsys.readouterr().err == "fastexec: building one for this machine, once ...\n"


def test_a_damaged_part_is_built_again(part):
    path = build.path_of(part)
    whole = path.read_bytes()
    path.write_bytes(whole[:1000])
    assert len(build.path_of(part).read_bytes()) == len(whole)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="only a checkout keeps its objects")
def test_an_edit_compiles_only_the_files_that_read_it(part, monkeypatch):
    (part.folder / "inner.h").write_text("constexpr int kTwo = 2;")
    (part.folder / "outer.h").write_text('#include "inner.h"')
    two = '#include "outer.h"\nextern "C" __attribute__((visibility("default"))) int two() { return kTwo; }'
    (part.folder / "two.cpp").write_text(two)
    build.path_of(part)
    (part.folder / "inner.h").write_text("constexpr int kTwo = 22;")
    commands, run = [], build._run
    monkeypatch.setattr(build, "_run", lambda command: (commands.append(command), run(command)))
    assert ctypes.CDLL(str(build.path_of(dataclasses.replace(part)))).two() == 22
    assert [each[-3] for each in commands if "-c" in each] == [str(part.folder / "two.cpp")]


def load(path):
    return ctypes.CDLL(str(path)).one()


def built_for_another_system(part, monkeypatch):
    """It is whole and has the right name, but needs a function that this system does not have."""
    (part.folder / "newer.inc").write_text("int newer(); int found = newer();")
    with monkeypatch.context() as patch:
        patch.setenv("CXX", f"c++ -include {part.folder / 'newer.inc'}")
        return build.path_of(part)


@pytest.mark.parametrize("is_read_only", [False, True])
def test_a_part_that_does_not_load_is_built_again_once(part, monkeypatch, capsys, is_read_only):
    foreign = built_for_another_system(part, monkeypatch)
    if is_read_only:
        make_read_only(monkeypatch, build.BUILT)
    capsys.readouterr()
    assert [build.loaded(part, load), build.loaded(part, load)] == [1, 1]
    assert capsys.readouterr().err.count("building one") == 1
    assert foreign.exists()


def test_a_new_build_that_does_not_load_says_what_to_try_and_is_not_repeated(part, monkeypatch, capsys):
    built_for_another_system(part, monkeypatch)
    capsys.readouterr()
    with monkeypatch.context() as patch:
        patch.setenv("CXX", f"c++ -include {part.folder / 'newer.inc'}")
        for _ in range(2):
            with pytest.raises(CompileError, match=r"failed to load.*undefined symbol.*Name a compiler in CXX"):
                build.loaded(part, load)
    assert capsys.readouterr().err.count("building one") == 1
    assert build.loaded(part, load) == 1


def test_a_part_that_does_not_load_and_no_compiler_gives_both_causes(part, monkeypatch):
    built_for_another_system(part, monkeypatch)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(CompileError, match=r"undefined symbol.*Install g\+\+"):
        build.loaded(part, load)


def test_the_headers_and_libraries_are_where_torch_says(monkeypatch):
    """conda-forge keeps them outside the package, and patches these functions."""
    monkeypatch.setattr(cpp_extension, "include_paths", lambda: ["/prefix/include", "/usr/include"])
    monkeypatch.setattr(cpp_extension, "library_paths", lambda: ["/prefix/lib"])
    compiling, linking = torch_abi.build_flags()
    assert "-isystem/prefix/include" in compiling and "-isystem/usr/include" not in compiling
    assert "-L/prefix/lib" in linking


def test_a_part_for_another_torch_is_not_used(part, monkeypatch):
    build.path_of(part)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build.path_of(dataclasses.replace(part)).exists()
    monkeypatch.setattr(torch, "__version__", "2.12.0")
    with pytest.raises(CompileError, match=r"Install g\+\+"):
        build.path_of(dataclasses.replace(part))


def test_a_read_only_package_builds_into_the_cache(part, tmp_path, monkeypatch):
    make_read_only(monkeypatch, build.BUILT)
    assert build.path_of(part).parent == tmp_path / "cache" / "library"


@pytest.mark.parametrize("cache", ["{}/cache", "{}/one.cpp/cache", "~no-such-user/cache"])
def test_without_a_cache_folder_it_builds_among_the_temporary_files(part, tmp_path, monkeypatch, cache):
    make_read_only(monkeypatch, build.BUILT, tmp_path / "cache" / "library")
    monkeypatch.setenv("FASTEXEC_CACHE_DIR", cache.format(tmp_path))
    path = build.path_of(part)
    assert path.parent == tmp_path / f"fastexec-{os.geteuid()}" / "library"
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build.path_of(part) == path


def test_with_nowhere_to_build_it_says_what_to_set(part, tmp_path, monkeypatch):
    make_read_only(monkeypatch, build.BUILT, tmp_path / "cache" / "library")
    (tmp_path / f"fastexec-{os.geteuid()}").symlink_to(tmp_path)  # as another user could have made
    with pytest.raises(CompileError, match=r"read-only.*Set FASTEXEC_CACHE_DIR"):
        build.path_of(part)


def test_a_failed_build_gives_the_compilers_words(part):
    (part.folder / "one.cpp").write_text("#include <no_such_header>")
    with pytest.raises(CompileError, match="no_such_header"):
        build.path_of(part)
    assert list(build.BUILT.glob("*.so")) == []
