"""Real models, with their published weights."""

import functools

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from benchmarks import peers
from examples import decode, hugging_face
from examples.demo import MINILM


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = AutoModel.from_pretrained(MINILM)

    def forward(self, tokens, mask):
        return self.model(tokens, mask).last_hidden_state


@pytest.mark.parametrize(("batch", "length", "threads"), [(1, 9, 1), (1, 9, 2), (8, 64, 1), (32, 128, 1), (32, 128, 2)])
@torch.no_grad()
def test_minilm(race, with_exported, batch, length, threads):
    torch.set_num_threads(threads)
    model = Encoder().eval()
    args = torch.randint(1000, 20000, (batch, length)), torch.ones(batch, length, dtype=torch.long)
    routes = {"eager": model, "torch.compile": torch.compile(model)}
    routes |= {name: torch.compile(model, backend=name) for name in ("fastexec", "fastexec_compile")}
    calls = {name: functools.partial(route, *args) for name, route in routes.items()}
    if with_exported and batch == 1 and (exported := peers.onnx_runtime(model, args)):
        calls["ONNX Runtime"] = exported
    expected = [model(*args)]
    for call in calls.values():
        torch.testing.assert_close(peers.as_tensors(call()), expected, rtol=1e-3, atol=1e-4)
    notes = (
        {"limit": peers.limit_microseconds(calls["eager"], model.model.encoder.parameters())} if threads == 1 else {}
    )
    title = f"MiniLM/{batch} x {length} tokens{', two threads' * (threads == 2)}"
    race(title, calls, rounds=30 if batch == 1 else 4, **notes)


@pytest.mark.parametrize("threads", [1, 2])
@torch.no_grad()
def test_decoding(race, threads):
    torch.set_num_threads(threads)
    reference, prompt = AutoModelForCausalLM.from_pretrained(decode.DISTILGPT2).eval(), [464, 2106, 286, 262]
    decoder = decode.decoder_from(reference)
    routes, expected = decode.routes_for(decoder), decode.reference_tokens(reference, prompt, 8)
    for step in routes.values():
        assert decode.generation(step, prompt, 8)() == expected
    calls = {name: functools.partial(step, torch.tensor([262]), torch.tensor([10])) for name, step in routes.items()}
    read = [each for each in decoder.parameters() if each is not decoder.positions.weight]
    notes = {"limit": peers.limit_microseconds(calls["eager"], read)} if threads == 1 else {}
    race(f"distilgpt2 in a hand-written decoding loop/one token{', two threads' * (threads == 2)}", calls, **notes)


def test_fine_tuning(race):
    name = list(hugging_face.MODELS)[1]
    (loader, check), batches = hugging_face.MODELS[name], hugging_face.batches_for(AutoTokenizer.from_pretrained(name))
    calls = {}
    for backend in ("eager", "fastexec", "fastexec_compile"):
        model = loader.from_pretrained(name, dtype=torch.float32)
        compiled = model if backend == "eager" else check(model, batches, backend)
        calls[backend] = functools.partial(hugging_face.fine_tuning_step, compiled.train(), batches[0])
    race("DistilBERT/fine-tuning step", calls, rounds=5)
