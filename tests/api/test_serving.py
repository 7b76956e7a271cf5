"""Hugging Face models, small and with random weights, on requests whose sizes change; and restarts."""

import gc
import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fastexec
from fastexec.cache import disk, memory
from fastexec.graph.recorder import Recorder
from fastexec.thunder import recording

transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
EXACT = {"fastexec": {"rtol": 0, "atol": 0}, "fastexec_compile": {"rtol": 1e-4, "atol": 1e-4}}


@pytest.fixture(autouse=True)
def fresh_dynamo(tmp_path, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(disk, "cache_folder", lambda name: tmp_path / "cache" / name)
    with torch.no_grad():
        yield


def served(compiled):
    return tuple(map(int, re.search(r"calls: (\d+) natively, .* (\d+) lean", fastexec.explain(compiled)).groups()))


def padded(rows, length):
    mask = torch.arange(length) < torch.randint(1, length + 1, (rows, 1))
    return {"input_ids": torch.randint(3, 99, (rows, length)), "attention_mask": mask.long()}


@pytest.mark.parametrize(("kind", "backend"), [("bert", "fastexec_compile"), ("roberta", "fastexec")])
def test_an_encoder_on_padded_batches(kind, backend):
    config = transformers.AutoConfig.for_model(kind, **SMALL, max_position_embeddings=40)
    model = transformers.AutoModel.from_config(config).eval()
    compiled = torch.compile(model, backend=backend)

    def check(*sizes):
        for batch in (padded(*each) for each in sizes):
            assert_close(compiled(**batch)[:2], model(**batch)[:2], **EXACT[backend])

    check((2, 5), (3, 9), (7, 7), (4, 30))
    unknown_token = padded(3, 8) | {"input_ids": torch.full((3, 8), 99)}
    with pytest.raises(IndexError, match="index out of range in self"):
        compiled(**unknown_token)
    check((5, 11))
    assert served(compiled)[0] == 5


@pytest.mark.parametrize("backend", EXACT)
def test_an_input_past_the_limit_raises_eagers_error(backend):
    config = transformers.AutoConfig.for_model("bert", **SMALL, max_position_embeddings=40)
    model = transformers.AutoModel.from_config(config).eval()
    compiled = torch.compile(model, backend=backend, dynamic=True)

    def request(length):
        ids = torch.randint(99, (1, length))
        return {"input_ids": ids, "position_ids": torch.arange(length)[None].clone(), "token_type_ids": ids * 0}

    def check(batch):
        assert_close(compiled(**batch)[:2], model(**batch)[:2], **EXACT[backend])

    check(request(9))
    for each in (model, compiled):
        with pytest.raises(IndexError, match=r"^index out of range in self$"):
            each(**request(41))
        for token in (99, -1):
            with pytest.raises(IndexError, match=r"^index out of range in self$"):
                each(**request(9) | {"input_ids": torch.full((1, 9), token)})
        with pytest.raises(RuntimeError, match=r"^The size of tensor a \(41\) must match the size of tensor b \(40\)"):
            each(torch.ones(1, 41, dtype=torch.long), token_type_ids=torch.zeros(1, 41, dtype=torch.long))
    check(request(40))
    assert served(compiled)[0] == 2


def test_jit_traces_an_attention_mask():
    model = transformers.AutoModel.from_config(transformers.BertConfig(**SMALL)).eval()
    jitted = fastexec.jit(model, compile=True, strict=True)
    full = padded(2, 5) | {"attention_mask": torch.ones(2, 5, dtype=torch.long)}  # which transformers drops
    for batch in (padded(2, 5), full, padded(2, 5)):
        assert_close(jitted(**batch)[:2], model(**batch)[:2], **EXACT["fastexec_compile"])
    assert served(jitted) == (3, 0)
    assert "entries: 2," in fastexec.explain(jitted)


@pytest.mark.parametrize(("kind", "cache", "beams"), [("mistral", None, 1), ("llama", "static", 1), ("llama", None, 2)])
def test_generate(kind, cache, beams):
    backend = "fastexec_compile"
    window = {"sliding_window": 8} if kind == "mistral" else {}
    config = transformers.AutoConfig.for_model(kind, **SMALL, **window, num_key_value_heads=2)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    settings = {"min_length": 14, "max_length": 14, "do_sample": False, "cache_implementation": cache}
    settings |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0, "num_beams": beams}
    prompts = [torch.randint(3, 99, (1, 4))] * 2
    expected = [model.generate(each, **settings).logits for each in prompts]
    model.forward = torch.compile(model.forward, backend=backend)
    assert_close([model.generate(each, **settings).logits for each in prompts], expected, **EXACT[backend])
    assert served(model.forward) == (20, 0)
    assert "specialised for" not in fastexec.explain(model.forward, source=True)


class Layer(nn.Module):
    """Views, writes, several results and a constant, which a repeat must all put on its own tensors."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 8)
        self.register_buffer("count", torch.zeros(4))

    def forward(self, x):
        left, right = self.linear(x).chunk(2, -1)
        left.mul_(torch.tensor([1.0, 2, 3, 4]))
        self.count += right.sum(0)
        return F.layer_norm(x + left.contiguous().relu_().view(x.size(0), -1) * right, (4,))


def layers(count):
    torch.manual_seed(0)
    return nn.Sequential(*(Layer() for _ in range(count)))


@pytest.fixture
def fake_runs(monkeypatch):
    runs, call = [], Recorder.call
    monkeypatch.setattr(Recorder, "call", lambda *args: runs.append(args[1]) or call(*args))
    return runs


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("dynamic", [False, True])
def test_layers_that_repeat_are_not_run_on_fakes(fake_runs, dynamic, mode):
    counts = []
    for depth in (3, 6):
        fake_runs.clear()
        model, twin, x = layers(depth), layers(depth), torch.randn(5, 4)
        compiled = torch.compile(lambda x: model(x).t().exp(), backend="fastexec", dynamic=dynamic)  # noqa: B023
        with mode():
            assert_close(compiled(x), twin(x).t().exp(), **EXACT["fastexec"])
        assert_close(*([(each.count, each.count._version) for each in m] for m in (model, twin)), **EXACT["fastexec"])
        assert served(compiled) == (1, 0)
        counts.append(len(fake_runs))
    assert counts[0] == counts[1]


def with_views(x, state):
    state.add_(x.sum(0))
    y = (x * state).softmax(-1)
    return y, y[:, 1], x.t(), None


def restart():
    torch.compiler.reset()
    memory.entries.clear()
    gc.collect()


def serve(backend, lengths, function=with_views, dtype=torch.float32):
    compiled, state, twin = torch.compile(function, backend=backend), *torch.ones(2, 4, dtype=dtype).clone()
    for length in lengths:
        x = torch.randn(length, 4, dtype=dtype)
        got = compiled(x, state)
        assert_close((got, state), (function(x, twin), twin), **EXACT[backend])
    return compiled, got


@pytest.mark.parametrize("backend", EXACT)
def test_a_restart_records_nothing_even_from_a_moved_cache(backend, tmp_path, monkeypatch):
    serve(backend, (3, 5))
    shutil.move(tmp_path / "cache", tmp_path / "moved")
    monkeypatch.setattr(disk, "cache_folder", lambda name: tmp_path / "moved" / name)
    monkeypatch.setattr(recording, "specialise", None)
    torch.set_num_threads(2)
    restart()
    compiled, (y, column, *_) = serve(backend, (3, 9, 7))
    assert column._base is y
    assert served(compiled) == (3, 0)
    assert "from the disk cache" in fastexec.explain(compiled, source=True)
    with torch.profiler.profile():
        assert_close(compiled(torch.zeros(6, 4), torch.ones(4))[0], torch.full((6, 4), 0.25))


def test_a_call_that_a_stored_program_declines_runs_lean_and_the_next_is_recorded():
    serve("fastexec", (3,))
    restart()
    compiled, _ = serve("fastexec", (3,))
    x = torch.randn(3, 4)
    twin, state = x.clone(), torch.from_numpy(x.numpy()[0])  # Dynamo does not see that these overlap
    assert_close(compiled(x, state), with_views(twin, twin[0]), **EXACT["fastexec"])
    assert "a stored trace was given up, because" in fastexec.explain(compiled)
    compiled(torch.randn(3, 4), torch.randn(4))
    assert served(compiled)[0] == 1


def test_an_entry_serves_only_its_own_graph_and_inputs():
    def other(x, state):
        state.add_(x.sum(0))
        y = (x * state).softmax(0)
        return y, y[:, 1], x.t(), None

    serve("fastexec", (3,))
    for changes in ({"function": other}, {"dtype": torch.float64}, {"backend": "fastexec_compile"}, {"lengths": (4,)}):
        restart()
        compiled, _ = serve(**{"backend": "fastexec", "lengths": (3,)} | changes)
        assert served(compiled) == (1, 0)
        assert "disk cache\n" not in fastexec.explain(compiled)


@pytest.mark.parametrize("damage", ["cut", "foreign"])
def test_a_damaged_entry_is_built_again(tmp_path, damage):
    serve("fastexec_compile", (3, 5))
    for path in (tmp_path / "cache" / "regions").iterdir():
        if damage == "cut":
            path.write_bytes(path.read_bytes()[:-9])
        else:
            disk.write(path.stem, json.dumps({"program": "AAAA"}).encode())
    for is_warm in (False, True):
        restart()
        compiled, _ = serve("fastexec_compile", (3, 5))
        assert served(compiled) == (2, 0)
        assert ("from the disk cache" in fastexec.explain(compiled)) == is_warm
