"""Runs a small policy and all-MiniLM-L6-v2 on fastexec's compiled path, beside eager, Thunder and torch.compile.

python -m examples.demo
"""

import functools

import torch
from tabulate import tabulate
from torch import nn
from transformers import AutoModel, AutoTokenizer

import fastexec
from examples.timing import best_seconds

import thunder
from thunder.dynamo import thunderfx

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def compare(title, routes, inputs, pick=lambda output: output):
    """Check each route against the first, then print their latencies."""
    print(f"\n{title}", flush=True)
    calls = {name: functools.partial(route, **inputs) for name, route in routes.items()}
    expected = pick(calls["eager"]())
    for name, call in calls.items():
        print(f"  checking {name} against eager", flush=True)
        torch.testing.assert_close(pick(call()), expected, rtol=1e-4, atol=1e-4)
    seconds = best_seconds(calls)
    rows = [(name, each * 1e6, seconds["eager"] / each) for name, each in seconds.items()]
    print(tabulate(rows, headers=("route", "µs a call", "speed against eager"), floatfmt=("", ".1f", ".2f")))


def small_policy():
    policy = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6)).eval()
    routes = {
        "eager": policy,
        "stock Thunder": thunder.jit(policy),
        "torch.compile": torch.compile(policy),
        "fastexec": fastexec.jit(policy, strict=True),
        "fastexec, compiled": fastexec.jit(policy, compile=True, strict=True),
    }
    compare("A policy of three layers, one observation", routes, {"input": torch.randn(1, 17)})


def sentence_encoder(model, inputs):
    # Stock Thunder cannot follow the code generation of Dynamo's lazy graph modules.
    stock = torch._dynamo.config.patch(use_lazy_graph_module=False)(thunderfx(model).__call__)
    routes = {
        "eager": model,
        "stock Thunder": stock,
        "torch.compile": torch.compile(model),
        "fastexec, compiled": torch.compile(model, backend="fastexec_compile"),
    }
    title = f"{MINILM}, {inputs['input_ids'].shape[1]} tokens"
    compare(title, routes, inputs, pick=lambda output: output.last_hidden_state)


@torch.no_grad()
def main():
    torch.set_num_threads(1)
    small_policy()
    inputs = AutoTokenizer.from_pretrained(MINILM)("How far away is the moon?", return_tensors="pt")
    sentence_encoder(AutoModel.from_pretrained(MINILM).eval(), dict(inputs))


if __name__ == "__main__":
    main()
