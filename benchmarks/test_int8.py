"""Models that torchao has quantized to int8, against the int8 forms of ONNX Runtime and llama.cpp."""

import copy
import functools
import importlib.util

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import fastexec
from benchmarks import limits, serving_peers
from benchmarks.start_up import MINILM
from benchmarks.test_serving import NEW_TOKENS, PROMPTS, SMOLLM, assert_all_native, take_turns


def quantized(model, config):
    torchao = pytest.importorskip("torchao.quantization")
    model = copy.deepcopy(model)
    torchao.quantize_(model, getattr(torchao, config)())
    return model


def int8_bytes(model):
    return sum(each.weight.numel() for each in model.modules() if isinstance(each, torch.nn.Linear))


def with_share_of_peak(milliseconds, least_seconds):
    return milliseconds | {"limit": 1e3 * least_seconds, "jit, % of peak": 1e5 * least_seconds / milliseconds["jit"]}


@torch.no_grad()
def test_minilm(record, with_exported, tmp_path):
    """On real text, since the kernel for AVX2 takes longer on activations without outliers."""
    exact, tokenizer = AutoModel.from_pretrained(MINILM).eval(), AutoTokenizer.from_pretrained(MINILM)
    model = quantized(exact, "Int8DynamicActivationInt8WeightConfig")
    ours = {
        "jit": fastexec.jit(model, compile=True, strict=True),
        "fastexec_compile": torch.compile(model, backend="fastexec_compile"),
    }
    routes = {"eager": model, "jit, float32": fastexec.jit(exact, compile=True)} | ours
    contenders = {name: lambda query, route=route: route(**query)[0] for name, route in routes.items()}
    queries = {
        length: dict(tokenizer(" ".join(PROMPTS), truncation=True, max_length=length, return_tensors="pt"))
        for length in (6, 12, 20, 30, 40)
    }
    names = "input_ids", "attention_mask", "token_type_ids"
    examples = [tuple(queries[length][name] for name in names) for length in (6, 40)]
    program = fastexec.export(lambda *given: model(**dict(zip(names, given, strict=True)))[0], examples, strict=True)
    contenders["exported"] = lambda query: program(*(query[name] for name in names))
    if with_exported and importlib.util.find_spec("onnxruntime"):
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(serving_peers.minilm_as_onnx(), tmp_path / "int8.onnx")
        session = serving_peers.minilm_on_onnx_runtime(tmp_path / "int8.onnx")
        contenders["ONNX Runtime"] = lambda query: session(**query)
    for query in queries.values():
        for name, serve in contenders.items():
            cosine = torch.cosine_similarity(serve(query).mean(1), exact(**query)[0].mean(1))
            assert cosine >= 0.995 or name == "ONNX Runtime"

    def least_milliseconds(query):
        seconds = take_turns({name: each for name, each in contenders.items() if name != "eager"}, [[query] * 5] * 10)
        return {name: 1e3 * min(times) for name, times in (take_turns(contenders, [[query]]) | seconds).items()}

    def row(length):
        weights, times = int8_bytes(model.encoder), least_milliseconds(queries[length])
        arithmetic = length * weights / limits.int8_rate() if limits.int8_rate() else 0
        return with_share_of_peak(times, max(arithmetic, weights / limits.read_bandwidth(weights)))

    def measure():
        return {f"{length} tokens": row(length) for length in queries}

    record("MiniLM with dynamic int8/*", "ms", measure)
    assert_all_native(ours["jit"])
    assert_all_native(ours["fastexec_compile"])


def test_generate(record, with_exported):
    """Ours include the prompt, the choice of each token and `generate`'s own Python; llama.cpp's steps do not."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    exact = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).eval()
    model = quantized(exact, "Int8WeightOnlyConfig")
    model.generation_config.eos_token_id = None  # replies of one length
    eager = model.forward
    routes = {
        "jit": fastexec.jit(eager, compile=True),
        "fastexec_compile": torch.compile(eager, backend="fastexec_compile"),
    }

    def generate(forward, prompt, **settings):
        model.forward = forward
        batch = tokenizer(prompt, return_tensors="pt")
        return model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False, **settings)

    for forward in routes.values():
        reply = generate(forward, PROMPTS[2], output_logits=True, return_dict_in_generate=True)
        with torch.no_grad():
            wanted, eagers = (each(reply.sequences[:, :-1]).logits[0, -NEW_TOKENS:] for each in (exact, eager))
        assert (torch.cat(reply.logits) - wanted).norm() <= 1.5 * (eagers - wanted).norm()
    contenders = {name: functools.partial(generate, forward) for name, forward in routes.items()}
    if with_exported and importlib.util.find_spec("llama_cpp"):
        steps = serving_peers.llama_cpp_steps(SMOLLM, "Q8_0")
        contenders["llama.cpp, bare Q8_0 steps"] = lambda prompt: steps(NEW_TOKENS, lambda: None)

    def measure():
        seconds = take_turns(contenders, [[PROMPTS[2]]] * 4)
        limit = int8_bytes(model) / limits.read_bandwidth(int8_bytes(model))
        return with_share_of_peak({name: 1e3 * min(times) / NEW_TOKENS for name, times in seconds.items()}, limit)

    record("SmolLM2-135M with int8 weights/a token of generate", "ms", measure)
    for each in routes.values():
        assert_all_native(each)
