"""Runs in a process of its own, and prints as JSON how long compiling took.

python -m benchmarks.start_up serve BACKEND LENGTH...    or    python -m benchmarks.start_up blocks BACKEND COUNT
"""

import json
import re
import sys
import time

import torch

from benchmarks.memory import megabytes, reset_peak


def serve(backend, *lengths):
    """Seconds from `torch.compile` until the thirtieth answer at each length. They include importing the backend."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    batches = [torch.randint(1000, 20000, (1, int(length))) for length in lengths]
    expected = [model(tokens, torch.ones_like(tokens))[0] for tokens in batches]
    started, elapsed = time.perf_counter(), []
    compiled = torch.compile(model, backend=backend)
    for tokens, wanted in zip(batches, expected, strict=True):
        results = [compiled(tokens, torch.ones_like(tokens))[0] for _ in range(30)]
        elapsed.append(time.perf_counter() - started)
        torch.testing.assert_close(results[-1], wanted, rtol=1e-3, atol=1e-4)
    return {"seconds": elapsed, "regions": re.findall(r"operations, (.*)", explanation(compiled, backend))}


def explanation(compiled, backend):
    import fastexec

    return "" if backend == "inductor" else fastexec.explain(compiled)


def blocks(backend, count):
    """The time of fastexec's own stages, and the memory that the whole compile adds, for a stack of blocks."""
    from benchmarks.workloads import Block

    x = torch.randn(1, 8, 64)
    torch.compile(lambda x: x.sin() @ x.mT, backend=backend)(x)  # imports and builds what any compile needs
    model = torch.nn.Sequential(*(Block(64, 4) for _ in range(int(count))))
    before = reset_peak()
    compiled = torch.compile(model, backend=backend)
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-3, atol=1e-3)
    added = megabytes("VmHWM") - before
    stages = re.findall(r"^  [\w :+]+: ([\d.]+) s$", explanation(compiled, backend), re.MULTILINE)
    return {"seconds": sum(map(float, stages)), "megabytes": added}


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch.no_grad():
        print(json.dumps({"serve": serve, "blocks": blocks}[sys.argv[1]](*sys.argv[2:])))
