"""Traces that outlive their process. Running a script's source again makes all its objects anew, as a restart does."""

import json
import math
import re
import textwrap
import warnings
import zlib

import numpy
import pytest
import torch
from torch.testing import assert_close

import fastexec
from fastexec.artifact import store
from fastexec.artifact.references import constant_as_data, constant_from_data
from fastexec.cache import disk
from fastexec.entry import maker
from fastexec.guards.records import exactly
from tests.python_harness import assert_same, snapshot

import thunder

HEADER = "import abc, collections, dataclasses, enum, functools, numpy, torch\nfrom torch import nn\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "cache_folder", lambda name: tmp_path / name)
    return tmp_path / "regions"


def started(source):
    torch.manual_seed(0)
    exec(HEADER + textwrap.dedent(source), script := {"__name__": "script"})
    return script


def run(source, **options):
    """The script defines `f` and `calls`. Returns the jitted `f`, whose results have been compared with eager's."""
    script = started(source)
    expected = [snapshot(script["f"](*args)) for args in script["calls"]]
    script = started(source)
    jitted = fastexec.jit(script["f"], **options)
    assert_same([snapshot(jitted(*args)) for args in script["calls"]], expected, "results")
    return jitted


def loaded(jitted):
    found = re.search(r"traces from the disk cache: (\d+)", fastexec.explain(jitted))
    return int(found[1]) if found else 0


def documents(folder):
    for path in folder.iterdir():
        document = json.loads(zlib.decompress(path.read_bytes().partition(b"\n")[2]))
        if "rows" in document:
            yield path.stem, document


SCRIPTS = {
    "a training step": """
        model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 1))
        optimizer, losses = torch.optim.Adam(model.parameters()), []
        def f(x):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            losses.append(loss.item())
            return [each.detach() for each in model.parameters()], torch.tensor(losses[-1])
        calls = [(torch.randn(2, 3),) for _ in range(4)]
    """,
    "sizes and numbers that vary": """
        def f(x, n):
            return (x * n).softmax(0)[1:], x.T
        calls = [(torch.randn(n, 2), n / 3) for n in range(2, 9)]
    """,
    "branches on data": """
        def f(x):
            return x.sin() if x.sum() > 0 else x.cos() if x[0] > 0 else -x
        calls = [(torch.tensor(each),) for each in ([1.0, 1], [1.0, -2], [-1.0, -1], [1.0, 1])]
    """,
    "NumPy in and out": """
        def f(array, numbers):
            return (torch.from_numpy(numpy.clip(array, 0, 1)) * torch.tensor(numbers)).numpy()
        calls = [(numpy.arange(2.0) * n, [n, 0.5]) for n in range(3)]
    """,
    "objects in the result": """
        Pair = collections.namedtuple("Pair", "low high")
        class Mode(enum.Enum):
            ON = 1
        @dataclasses.dataclass(slots=True)
        class Result:
            pair: Pair
            mode: Mode
        def f(x):
            result = Result(Pair(x.min(), x.max(0)), Mode.ON)
            return result.pair, result.mode, {"shape": x.shape, "dtype": x.dtype}
        calls = [(torch.randn(3),)]
    """,
    "an address as a key": """
        weight = torch.randn(2)
        def f(x):
            return {id(weight): x + 1}[id(weight)]
        calls = [(torch.randn(2),)]
    """,
}


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_restart_traces_nothing(name, compiles, monkeypatch):
    first = run(SCRIPTS[name], compile=compiles)
    monkeypatch.setattr(maker, "capture", None)
    again = run(SCRIPTS[name], compile=compiles)
    assert loaded(again) == thunder.cache_misses(again) == thunder.cache_misses(first)
    assert thunder.cache_hits(again) == thunder.cache_hits(first)
    assert " 0 lean, 0 by fallback" in fastexec.explain(again)


MODEL = """
    SCALE = 2
    class Mode(enum.Enum):
        ON = 3
        def __str__(self): return "on"
    class Shape(abc.ABC): pass
    class Base(nn.Module):
        shift = 1.0
        def bend(self, x): return x.sin()
    class Other(nn.Module):
        shift = 1.0
        def bend(self, x): return x.cos()
    def first(self): return 5
    def second(self): return 6
    def helper(x, power=2, *, sign=1): return sign * (lambda y: y + 4)(x) ** power
    def closing(value): return lambda x: x - value
    Point = collections.namedtuple("Point", "x y")
    class Model(Base):
        one, two = property(first), property(first)
        def __init__(self):
            super().__init__()
            self.weight, self.act, self.sub = torch.randn(2), torch.relu, closing(7)
        def forward(self, x):
            x = self.sub(helper(self.bend(x) * SCALE + self.shift)) * self.weight
            x = self.act(x) + self.one * self.two + Mode.ON.value + len(f"{Mode.ON}") + Point(1, 2).x
            return inner(x) + isinstance(self, Shape) + (left is right) + ("a" in names)
    Shape.register(Model)
    inner = torch.compiler.disable(functools.partial(torch.add, other=1))
    left = right = nn.ReLU()
    names = {"a", "b", "c"}
    f, calls = Model(), [(torch.randn(2),)]
"""
EDITS = {
    "a function": ("x.sin()", "x.tan()"),
    "a function in a function": ("y + 4", "y + 5"),
    "a global": ("SCALE = 2", "SCALE = 2.5"),
    "a default": ("power=2", "power=3"),
    "a keyword's default": ("sign=1", "sign=-1"),
    "a class attribute": ("Base(nn.Module):\n        shift = 1.0", "Base(nn.Module):\n        shift = 2.0"),
    "a base class": ("Model(Base)", "Model(Other)"),
    "a new override": ("        def forward", "        def bend(self, x): return x\n        def forward"),
    "a closure": ("closing(7)", "closing(8)"),
    "a built-in function": ("torch.relu", "torch.sigmoid"),
    "a property": ("property(first), property(first)", "property(first), property(second)"),
    "an enum's value": ("ON = 3", "ON = 4"),
    "an enum's method": ('return "on"', 'return "switched on"'),
    "a named tuple's fields": ('"x y"', '"y x"'),
    "a registration": ("Shape.register(Model)", ""),
    "what a wrapper wraps": ("torch.add, other", "torch.sub, other"),
    "which objects are one": ("left = right = nn.ReLU()", "left, right = nn.ReLU(), nn.ReLU()"),
    "a set": ('{"a", "b"', '{"z", "b"'),
    "a dtype": ("[(torch.randn(2),)]", "[(torch.randn(2).double(),)]"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_noticed(edit):
    run(MODEL, strict=True)
    assert loaded(run(MODEL, strict=True)) == 1
    old, new = EDITS[edit]
    assert MODEL.count(old) == 1
    assert loaded(run(MODEL.replace(old, new), strict=True)) == 0
    assert loaded(run(MODEL, strict=True)) == 1


def test_new_weights_and_moved_lines_still_fit():
    run(MODEL)
    assert (
        loaded(run("\n\n    # a comment" + MODEL.replace("torch.randn(2), torch.relu", "torch.ones(2), torch.relu")))
        == 1
    )


def test_explain_says_what_did_not_fit():
    run(MODEL)
    said = fastexec.explain(run(MODEL.replace("SCALE = 2", "SCALE = 3")))
    assert "a stored trace did not fit, because SCALE has changed" in said


def test_a_loaded_trace_keeps_its_guards():
    run(MODEL)
    script = started(MODEL)
    model, ((x,),) = script["f"], script["calls"]
    jitted = fastexec.jit(model)
    changes = ["pass", "SCALE = 3", "Base.shift = 4.0", "helper.__defaults__ = (1,)", "Model.one = property(second)"]
    for misses, change in enumerate([*changes, "names.remove('a')", "f.register_forward_hook(lambda *a: a[2] * 2)"], 1):
        exec(change, script)
        assert_close(jitted(x), model(x))
        assert thunder.cache_misses(jitted) == misses
    assert loaded(jitted) == 1


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("x + hash('name') % 7", "it uses a hash"),
        ("x + id(weight) % 7", "it computes with an address"),
        ("(x + 1, id(weight))[0] * (id(weight) in seen)", "it keeps an address"),
        ("torch.stack([x * len(each) for each in {'a', 'bb'}])", "the order of a set"),
        ("x * len(repr(abc.ABC()))", "which has its address"),
        ("x * weight", "a result needs a gradient"),
        ("(x + 1) * len(dir(x))", "Python runs a part of it"),
        ("x + torch.rand(2, generator=generator)", "a generator of its own"),
    ],
)
def test_explain_says_why_a_trace_is_not_stored(body, cause):
    script = started(
        f"weight, seen, generator = nn.Parameter(torch.ones(2)), {{}}, torch.Generator()\nf = lambda x: {body}"
    )
    for _ in range(2):
        jitted = fastexec.jit(script["f"])
        jitted(torch.ones(2))
    assert loaded(jitted) == 0
    assert re.search(f"a restart will trace again, because .*{cause}", fastexec.explain(jitted))


def test_a_call_that_the_stored_program_refuses_is_right_and_the_next_is_traced():
    def f(x, y):
        x.add_(1)
        return x * y

    fastexec.jit(f)(torch.ones(2), torch.ones(2))
    jitted = fastexec.jit(f)
    for _ in range(3):
        x = torch.ones(2)
        assert jitted(x, x[:]).tolist() == [4, 4]
    assert (loaded(jitted), thunder.cache_misses(jitted)) == (1, 2)
    assert "a stored trace was given up" in fastexec.explain(jitted)


def test_the_profiler_sees_operations_after_a_restart():
    run(MODEL)
    jitted = run(MODEL)
    with torch.profiler.profile() as profile:
        jitted(torch.ones(2))
    assert "aten::sin" in {each.name for each in profile.events()}


def test_thunders_tools_show_a_loaded_trace():
    first, again = run(SCRIPTS["sizes and numbers that vary"]), run(SCRIPTS["sizes and numbers that vary"])
    names = [[each.sym.name for each in thunder.last_traces(jitted)[0].bound_symbols] for jitted in (first, again)]
    assert names[0] == names[1]
    assert "fastexec0(" in str(thunder.last_traces(again)[-1])
    assert "def prologue" in str(thunder.last_prologue_traces(again)[-1])
    assert "program fastexec0(" in fastexec.explain(again, source=True)


def test_sizes_that_come_often_get_an_entry_after_a_restart_too():
    source = "f = lambda x: x.sin()\ncalls = [(torch.ones(n),) for n in (2, 3, *[4] * 200)]"
    entries = [re.search(r"entries: (\d+)", fastexec.explain(run(source)))[1] for _ in range(2)]
    assert entries == ["3", "3"]


def test_an_entry_holds_no_weights_and_no_arguments(folder):
    model = torch.nn.Linear(300, 300).requires_grad_(False)
    model.notes = "private notes"
    fastexec.jit(model)(torch.randn(300))
    ((_, document),) = documents(folder)
    assert len(text := json.dumps(document)) < 20_000
    assert "private" not in text


@pytest.mark.parametrize(
    "function", ["builtins.exec", "other.system", ["found", ["found", ["named", "os", "getpid"], ""]]]
)
def test_an_entry_cannot_name_any_other_function(folder, function):
    run(MODEL)
    ((key, document),) = documents(folder)
    document["actions"].append([function])
    disk.write(key, zlib.compress(json.dumps(document).encode()))
    assert loaded(run(MODEL)) == 0


def test_an_entry_with_any_part_missing_is_traced_again(folder):
    run(SCRIPTS["NumPy in and out"])
    key, document = next(documents(folder))
    for name in document:
        disk.write(key, zlib.compress(json.dumps({each: document[each] for each in document.keys() - {name}}).encode()))
        run(SCRIPTS["NumPy in and out"])


def test_the_traces_under_one_key_are_bounded(folder, monkeypatch):
    monkeypatch.setattr(store, "MOST_PLACES", 3)
    for start in (0, 5):
        run(f"f = lambda x, name: x + len(name)\ncalls = [(torch.ones(2), 'a' * n) for n in {range(start, start + 5)}]")
    assert len(list(documents(folder))) == 3


def test_a_limit_on_compilations_counts_loaded_traces():
    source = "f = lambda x, name: x + len(name)\ncalls = [(torch.ones(2), 'a' * n) for n in range(3)]"
    for _ in range(2):
        with warnings.catch_warnings(record=True, action="always") as said:
            jitted = run(source, fastexec_recompile_limit=2)
        assert ["limit of 2" in str(each.message) for each in said] == [True]
    assert loaded(jitted) == 2


def test_it_can_be_turned_off(folder):
    run(MODEL, fastexec_disk_cache=False)
    assert not folder.exists()


@pytest.mark.parametrize(
    "value",
    [
        *(
            None,
            True,
            2**70,
            -0.0,
            -math.nan,
            1e-320,
            1j,
            "\udc80",
            b"\0",
            (1, (2.0,)),
            range(1, 9, 2),
            torch.Size([2]),
        ),
        *(
            torch.device("cpu"),
            torch.bfloat16,
            torch.channels_last,
            numpy.float32(0.1),
            numpy.bool_(1),
            numpy.dtype("i2"),
        ),
    ],
    ids=repr,
)
def test_a_constant_comes_back_exactly(value):
    assert exactly(constant_from_data(json.loads(json.dumps(constant_as_data(value))))) == exactly(value)
