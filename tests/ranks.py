"""One of two gloo ranks. Each way to train in parallel must give the gradients of one process on the whole batch."""

import contextlib
import copy
import gc
import json
import re
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fastexec

import thunder
import thunder.distributed

ROUTES = {
    "DistributedDataParallel of jit": lambda model: DistributedDataParallel(fastexec.jit(model, strict=True)),
    "DistributedDataParallel of compiled jit": lambda model: DistributedDataParallel(fastexec.jit(model, True, True)),
    "backend of DistributedDataParallel": lambda model: torch.compile(
        DistributedDataParallel(model), backend="fastexec"
    ),
    "compile backend of DistributedDataParallel": lambda model: torch.compile(
        DistributedDataParallel(model), backend="fastexec_compile"
    ),
    "DistributedDataParallel of backend": lambda model: DistributedDataParallel(
        torch.compile(model, backend="fastexec")
    ),
    "thunder ddp": lambda model: thunder.distributed.ddp(fastexec.jit(model, strict=True)),
    "thunder ddp, compiled": lambda model: thunder.distributed.ddp(fastexec.jit(model, True, True)),
    "thunder fsdp": lambda model: thunder.distributed.fsdp(
        fastexec.jit(model, strict=True), device=torch.device("cpu")
    ),
}


def check(name, rank, accumulates):
    torch.manual_seed(0)
    torch.compiler.reset()
    model, batches = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)), torch.randn(2, 2, 3, 4)
    single, parallel = copy.deepcopy(model), ROUTES[name](model)
    # Thunder's own no_sync reduces the gradients as its block ends, so both steps go inside it.
    inside = 2 if name.startswith("thunder") else 1
    with parallel.no_sync() if accumulates else contextlib.nullcontext():
        for batch in batches[:inside]:
            parallel(batch[rank]).square().sum().backward()
    for batch in batches[inside:]:
        parallel(batch[rank]).square().sum().backward()
    (single(batches).square().sum() / 2).backward()
    expected = [each.grad.chunk(2)[rank] if "fsdp" in name else each.grad for each in single.parameters()]
    torch.testing.assert_close([each.grad for each in parallel.parameters()], expected, msg=f"{name}, {accumulates=}")
    with torch.no_grad():
        torch.testing.assert_close(parallel(batches[0, 0]), single(batches[0, 0]))


def check_whole_step(rank, compiles):
    """The wrapper's own work is host calls. The passes and the optimizer are programs."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    single, parallel = copy.deepcopy(model), DistributedDataParallel(model)

    def step(model, optimizer, x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    jitted = fastexec.jit(step, compiles)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in (parallel, single)]
    for batch in torch.randn(5, 2, 3, 4):
        jitted(parallel, optimizers[0], batch[rank])
        step(single, optimizers[1], batch)
    torch.testing.assert_close(list(parallel.parameters()), list(single.parameters()))
    report = fastexec.explain(jitted, source=True)
    assert "fallbacks: 0" in report and re.search(r"program fastexec.*grad: float32", report), report[:2000]


def main(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    passed = []
    for name in ROUTES:
        for accumulates in (False, True):
            check(name, rank, accumulates)
        passed.append(name)
    for compiles in (False, True):
        check_whole_step(rank, compiles)
    # A DDP wrapper that outlives the group can deadlock with gloo's threads.
    torch.compiler.reset()
    gc.collect()
    dist.destroy_process_group()
    print(json.dumps(passed))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
