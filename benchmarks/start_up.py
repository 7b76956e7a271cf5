"""Runs in a process of its own, and prints as JSON the time and the memory that a job took.

python -m benchmarks.start_up serve BACKEND | blocks BACKEND COUNT | long_run BACKEND
"""

import json
import random
import re
import sys
import time

import torch

from benchmarks.memory import megabytes, reset_peak

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def queries(count):
    """The same stream on each run, of 4 to 60 tokens a query."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(4, 61, (count,), generator=generator).tolist()
    return [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
        for ids in (torch.randint(1000, 20000, (1, length), generator=generator) for length in lengths)
    ]


def serve(backend):
    """Seconds from `torch.compile` until each of the first five answers, and the peak memory after a hundred.

    The seconds include importing the backend. With the backend "none" the model runs as it is.
    """
    from transformers import AutoModel

    model, requests = AutoModel.from_pretrained(MINILM).eval(), queries(100)
    expected = [model(**query)[0] for query in requests[:5]]
    started, elapsed = time.perf_counter(), []
    compiled = model if backend == "none" else torch.compile(model, backend=backend)
    for query, wanted in zip(requests, expected, strict=False):
        result = compiled(**query)[0]
        elapsed.append(time.perf_counter() - started)
        torch.testing.assert_close(result, wanted, rtol=1e-3, atol=1e-4)
    for query in requests[5:]:
        compiled(**query)
    return {"seconds": elapsed, "megabytes": megabytes("VmHWM"), "explanation": explanation(compiled, backend)}


def explanation(compiled, backend):
    if not backend.startswith("fastexec"):
        return ""
    import fastexec

    return fastexec.explain(compiled)


def blocks(backend, count):
    """The time of fastexec's own stages, and the memory that the whole compile adds, for a stack of blocks."""
    from benchmarks.workloads import Block

    x = torch.randn(1, 8, 64)
    # Imports and builds what any compile needs.
    torch.compile(lambda x: x.sin() @ x.mT, backend=backend, options={"disk_cache": False})(x)
    model = torch.nn.Sequential(*(Block(64, 4) for _ in range(int(count))))
    before = reset_peak()
    compiled = torch.compile(model, backend=backend)
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-3, atol=1e-3)
    added = megabytes("VmHWM") - before
    stages = re.findall(r": ([\d.]+) s\b", explanation(compiled, backend).partition("Compile time:")[2])
    return {"seconds": sum(map(float, stages)), "megabytes": added}


def long_run(backend):
    """The resident memory of a small server. It meets 496 sets of sizes, more than a program keeps plans for."""
    from transformers import AutoModel, BertConfig

    sizes = {"vocab_size": 999, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = AutoModel.from_config(BertConfig(**sizes, num_hidden_layers=1)).eval()
    compiled, draw, resident = torch.compile(model, backend=backend), random.Random(0), {}
    for count in range(1, 10_001):
        rows, length = draw.randint(2, 5), draw.randint(5, 128)
        mask = torch.arange(length) < torch.randint(1, length + 1, (rows, 1))
        batch = {"input_ids": torch.randint(999, (rows, length)), "attention_mask": mask.long()}
        result = compiled(**batch)[0]
        if count <= 20:
            torch.testing.assert_close(result, model(**batch)[0], rtol=1e-3, atol=1e-4)
        if count in (100, 1000, 10_000):
            resident[f"after {count:,}"] = megabytes("VmRSS")
    assert "calls: 10000 natively" in explanation(compiled, backend)
    return resident


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch.no_grad():
        print(json.dumps({"serve": serve, "blocks": blocks, "long_run": long_run}[sys.argv[1]](*sys.argv[2:])))
