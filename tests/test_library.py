"""How the native library is found and built, on a part that takes a moment."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastexec.errors import CompileError
from fastexec.runtime import build


@pytest.fixture
def part(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "BUILT", tmp_path / "built")
    monkeypatch.setenv("FASTEXEC_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "one.cpp").write_text("int one() { return 1; }")
    return build.Part("one", tmp_path, (), uses_torch=True)


def test_it_is_built_once_with_a_word(part, capsys):
    with ThreadPoolExecutor(3) as workers:
        assert len(set(workers.map(build.path_of, [part] * 3))) == 1
    assert capsys.readouterr().err == "fastexec: building one for this machine, once ...\n"


def test_a_damaged_part_is_built_again(part):
    path = build.path_of(part)
    whole = path.read_bytes()
    path.write_bytes(whole[:1000])
    assert len(build.path_of(part).read_bytes()) == len(whole)


def test_a_part_for_another_torch_is_not_used(part, monkeypatch):
    build.path_of(part)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build.path_of(dataclasses.replace(part)).exists()
    monkeypatch.setattr(torch, "__version__", "2.12.0")
    with pytest.raises(CompileError, match=r"Install g\+\+"):
        build.path_of(dataclasses.replace(part))


def test_a_read_only_package_builds_into_the_cache(part, tmp_path, monkeypatch):
    monkeypatch.setattr(
        build.os, "access", lambda path, mode, real=build.os.access: mode != build.os.W_OK and real(path, mode)
    )
    assert build.path_of(part).parent == tmp_path / "cache" / "library"


def test_a_failed_build_gives_the_compilers_words(part):
    (part.folder / "one.cpp").write_text("#include <no_such_header>")
    with pytest.raises(CompileError, match="no_such_header"):
        build.path_of(part)
    assert list(build.BUILT.glob("*.so")) == []
