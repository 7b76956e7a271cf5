"""More architectures on traffic whose lengths change, and the memory of a server that runs for long."""

import functools
import random
import statistics

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from benchmarks.memory import megabytes, reset_peak
from benchmarks.test_serving import PROMPTS, assert_all_native, sentences, take_turns

BACKEND = "fastexec_compile"
ENCODERS = {
    "distilbert-base-uncased": "distilbert/distilbert-base-uncased",
    "all-mpnet-base-v2": "sentence-transformers/all-mpnet-base-v2",
}
DECODERS = {
    "distilgpt2": ("distilbert/distilgpt2", AutoModelForCausalLM),
    "pythia-70m": ("EleutherAI/pythia-70m", AutoModelForCausalLM),
    "t5-small": ("google-t5/t5-small", AutoModelForSeq2SeqLM),
}
NEW_TOKENS = 32


def keeping(results, serve):
    return lambda request: results.append(serve(request))


@pytest.mark.parametrize("name", ENCODERS)
@torch.no_grad()
def test_encoder(record, name):
    tokenizer, model = AutoTokenizer.from_pretrained(ENCODERS[name]), AutoModel.from_pretrained(ENCODERS[name]).eval()
    compiled, expected, got = torch.compile(model, backend=BACKEND), [], []
    batches = [tokenizer(sentences(2 + at % 3, at), padding=True, return_tensors="pt") for at in range(23)]
    contenders = {
        "eager": keeping(expected, lambda batch: model(**batch)[0]),
        BACKEND: keeping(got, lambda batch: compiled(**batch)[0]),
    }
    take_turns(contenders, [batches[:3]])

    def measure():
        seconds = take_turns(contenders, [batches[at : at + 5] for at in range(3, len(batches), 5)])
        means = {route: 1e3 * statistics.mean(times) for route, times in seconds.items()}
        return means | {f"{route}, slowest": 1e3 * max(times) for route, times in seconds.items()}

    record(f"Other encoders, a padded batch of 2 to 4 sentences/{name}", "ms", measure)
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4)
    assert_all_native(compiled)


@pytest.mark.parametrize("name", DECODERS)
def test_decoder(record, name):
    """The time includes the prompt. T5's `generate` runs its encoder outside `forward`, so eagerly."""
    checkpoint, kind = DECODERS[name]
    tokenizer, expected, got = AutoTokenizer.from_pretrained(checkpoint), [], []
    eager, compiled = (kind.from_pretrained(checkpoint, dtype=torch.float32).eval() for _ in range(2))
    compiled.forward = torch.compile(compiled.forward, backend=BACKEND)

    def generate(model, prompt, count=NEW_TOKENS, **settings):
        settings |= {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0, "do_sample": False}
        return model.generate(**tokenizer(prompt, return_tensors="pt"), **settings)

    for prompt in PROMPTS[:2]:
        replies = (
            generate(each, prompt, 6, output_logits=True, return_dict_in_generate=True) for each in (compiled, eager)
        )
        torch.testing.assert_close(*(each.logits for each in replies), rtol=1e-3, atol=1e-3)
    contenders = {
        "eager": keeping(expected, functools.partial(generate, eager)),
        BACKEND: keeping(got, functools.partial(generate, compiled)),
    }

    def measure():
        seconds = take_turns(contenders, [[each] for each in PROMPTS[2:]])
        return {route: 1e3 * statistics.mean(times) / NEW_TOKENS for route, times in seconds.items()}

    record(f"Other decoders in float32, a token of generate/{name}", "ms", measure)
    torch.testing.assert_close(got, expected)
    assert_all_native(compiled.forward)


@torch.no_grad()
def test_memory_growth(record):
    """There are 496 sets of sizes, more than a program keeps plans for."""
    sizes = {"vocab_size": 999, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = AutoModel.from_config(transformers.BertConfig(**sizes, num_hidden_layers=1)).eval()
    compiled, draw = torch.compile(model, backend=BACKEND), random.Random(0)

    def request():
        rows, length = draw.randint(2, 5), draw.randint(5, 128)
        mask = torch.arange(length) < torch.randint(1, length + 1, (rows, 1))
        return {"input_ids": torch.randint(999, (rows, length)), "attention_mask": mask.long()}

    def serve(count):
        for _ in range(count):
            compiled(**request())

    for batch in (request() for _ in range(20)):
        torch.testing.assert_close(compiled(**batch)[0], model(**batch)[0], rtol=1e-3, atol=1e-4)

    def measure():
        before = reset_peak()
        serve(1000)
        warm = megabytes("VmRSS")
        serve(9000)
        return {"before": before, "after 1,000": warm, "after 10,000": megabytes("VmRSS"), "peak": megabytes("VmHWM")}

    record(
        "Memory over 10,000 requests of changing length/a BERT with random weights, one layer, 64 wide", "MB", measure
    )
    assert_all_native(compiled)
