"""Unchanged Hugging Face models on traffic whose lengths change."""

import functools
import importlib.util
import itertools
import random
import re
import statistics
import time
import types

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import fastexec
from benchmarks import peers, serving_peers
from benchmarks.start_up import MINILM, queries

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = (
    "The capital of France is",
    "Write a short poem about the sea and the sky, please.",
    "List three uses of a paper clip.",
    "Explain to a child, in a few simple words, why the sky is blue and the grass is green.",
    "What is the tallest mountain on Earth?",
)
NEW_TOKENS = 64
THREADS = {1: "one thread", 2: "two threads"}


def take_turns(contenders, turns):
    """The seconds that each contender takes for each request. All have one turn's requests before any has the next."""
    seconds = {name: [] for name in contenders}
    for requests in turns:
        for name, serve in contenders.items():
            for request in requests:
                started = time.perf_counter()
                serve(request)
                seconds[name].append(time.perf_counter() - started)
    return seconds


def p99(times):
    return statistics.quantiles(times, n=100)[98]


def summary_rows(threads, seconds, **summaries):
    return {
        f"{THREADS[threads]}, {kind}": {name: 1e3 * summary(times) for name, times in seconds.items()}
        for kind, summary in summaries.items()
    }


def assert_all_native(compiled):
    assert re.search(r"calls: [1-9]\d* natively, 0 by torch.compile, 0 lean", fastexec.explain(compiled))


@pytest.mark.parametrize("threads", THREADS)
@torch.no_grad()
def test_stream(record, with_exported, threads):
    torch.set_num_threads(threads)
    model, requests = AutoModel.from_pretrained(MINILM).eval(), queries(605)
    compiled = {name: torch.compile(model, backend=name) for name in ("fastexec", "fastexec_compile")}
    compiled["jit"] = fastexec.jit(model, compile=True)
    contenders = {
        name: lambda query, route=route: route(**query)[0] for name, route in ({"eager": model} | compiled).items()
    }
    names = list(requests[0])
    examples = [tuple(each.values()) for each in requests[:5]]
    program = fastexec.export(
        lambda *given: model(**dict(zip(names, given, strict=True)))[0], examples, threads=threads
    )
    contenders["export"] = lambda query: program(*query.values())
    if with_exported and importlib.util.find_spec("onnxruntime"):
        session = serving_peers.minilm_on_onnx_runtime()
        contenders["ONNX Runtime"] = lambda query: session(**query)
    for query in requests[:5]:
        for name, serve in contenders.items():
            tolerance = 0 if name == "fastexec" else 1e-3
            torch.testing.assert_close(serve(query), model(**query)[0], rtol=tolerance, atol=tolerance / 10)

    @functools.cache
    def limit(shape):
        call = functools.partial(model, torch.ones(shape, dtype=torch.long))
        return peers.limit_microseconds(call, model.encoder.parameters()) / 1e6

    def measure():
        seconds = take_turns(contenders, [requests[at : at + 30] for at in range(5, len(requests), 30)])
        if threads == 1:
            seconds["limit"] = [limit(query["input_ids"].shape) for query in requests[5:]]
        return summary_rows(threads, seconds, mean=statistics.mean, median=statistics.median, p99=p99, slowest=max)

    record("MiniLM, 600 queries of 4 to 60 tokens/*", "ms", measure)
    for each in compiled.values():
        assert_all_native(each)


def sentences(count, seed):
    draw, words = random.Random(seed), " ".join(PROMPTS).split()
    return [" ".join(draw.choices(words, k=draw.randint(2, 45))) for _ in range(count)]


def encode_by_onnx_runtime(tokenizer, session, texts, batch_size=32):
    """What sentence-transformers' ONNX back end does. It needs Optimum, which does not run on transformers 5."""
    order = sorted(range(len(texts)), key=lambda at: -len(texts[at]))
    embeddings = torch.empty(len(texts), 384)
    for chosen in (order[at : at + batch_size] for at in range(0, len(order), batch_size)):
        batch = tokenizer([texts[at] for at in chosen], padding=True, return_tensors="pt")
        mask = batch["attention_mask"].unsqueeze(-1)
        embeddings[chosen] = F.normalize((session(**batch) * mask).sum(1) / mask.sum(1))
    return embeddings.numpy()


@pytest.mark.parametrize("threads", THREADS)
def test_encode(record, with_exported, threads):
    library = pytest.importorskip("sentence_transformers")
    torch.set_num_threads(threads)
    eager, compiled = (library.SentenceTransformer(MINILM, device="cpu") for _ in range(2))
    compiled.compile(backend="fastexec_compile", dynamic=True)
    contenders = {"eager": eager.encode, "fastexec_compile": compiled.encode}
    if with_exported and importlib.util.find_spec("onnxruntime"):
        session = serving_peers.minilm_on_onnx_runtime()
        peer = functools.partial(encode_by_onnx_runtime, eager.tokenizer, session)
        contenders["ONNX Runtime, same tokenizer and pooling"] = peer
    first, *requests = (sentences(count, seed) for seed, count in enumerate((70, 100, 45, 150, 12, 80, 58, 120, 35)))
    expected = eager.encode(first)
    for encode in contenders.values():
        torch.testing.assert_close(encode(first), expected, rtol=1e-3, atol=1e-4)

    def measure():
        seconds = take_turns(contenders, [[each] for each in requests])
        return {name: sum(times) for name, times in seconds.items()}

    record(f"SentenceTransformer.encode, 600 sentences/{THREADS[threads]}", "s", measure)
    assert_all_native(compiled)


@pytest.mark.parametrize("threads", THREADS)
def test_generate(record, with_exported, threads):
    """Ours and eager's include the prompt, the choice of each token and `generate`'s own Python; llama.cpp's do not."""
    torch.set_num_threads(threads)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    eager, compiled = (AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16).eval() for _ in range(2))
    eager.generation_config.eos_token_id = compiled.generation_config.eos_token_id = None  # replies of one length
    compiled.forward = torch.compile(compiled.forward, backend="fastexec_compile")

    def generate(model, prompt, count=NEW_TOKENS, **settings):
        batch = tokenizer(prompt, return_tensors="pt")
        return model.generate(**batch, max_new_tokens=count, do_sample=False, **settings)

    exact = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).eval()
    errors = []  # one token's varies tenfold, in eager too
    for prompt in PROMPTS[:2]:
        reply = generate(compiled, prompt, output_logits=True, return_dict_in_generate=True)
        with torch.no_grad():
            wanted, eagers = (model(reply.sequences[:, :-1]).logits[0, -NEW_TOKENS:] for model in (exact, eager))
        errors.append((torch.stack([torch.cat(reply.logits), eagers]) - wanted).norm(dim=2).mean(1))
    our_error, eagers_error = sum(errors)
    assert our_error < 1.25 * eagers_error
    gaps = {}

    def clocked(name, reply):
        """`reply(prompt, tick)` ticks at each token. The wait for the first is no gap between two."""

        def serve(prompt):
            ticks = []
            reply(prompt, lambda *_: ticks.append(time.perf_counter()))
            gaps.setdefault(name, []).extend(b - a for a, b in itertools.pairwise(ticks[-NEW_TOKENS:]))

        return serve

    def streamed(model, prompt, tick):
        generate(model, prompt, streamer=types.SimpleNamespace(put=tick, end=lambda: None))

    replies = {"eager": functools.partial(streamed, eager), "fastexec_compile": functools.partial(streamed, compiled)}
    if with_exported and importlib.util.find_spec("llama_cpp"):
        steps = serving_peers.llama_cpp_steps(SMOLLM)
        steps(2, lambda: None)
        replies["llama.cpp, bare steps"] = lambda prompt, tick: steps(NEW_TOKENS, tick)
    contenders = {name: clocked(name, reply) for name, reply in replies.items()}

    def measure():
        seconds = take_turns(contenders, [[each] for each in PROMPTS[2:]])
        if threads == 1:
            step = functools.partial(eager, torch.ones(1, 1, dtype=torch.long))
            gaps["limit"] = [peers.limit_microseconds(step, eager.parameters()) / 1e6] * 2
        rows = summary_rows(threads, seconds, mean=lambda times: statistics.mean(times) / NEW_TOKENS)
        return rows | summary_rows(threads, gaps, median=statistics.median, p99=p99)

    record("SmolLM2-135M in bfloat16, a token of generate/*", "ms", measure)
    assert_all_native(compiled.forward)
