"""More architectures on traffic whose lengths change."""

import functools
import statistics

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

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
