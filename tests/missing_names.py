"""Uses fastexec once for each private name of torch, with that name reported missing. Prints the outcomes as JSON.

Each use is a fork of one process that has torch and Thunder warmed up, but has not imported fastexec.
With the argument "whole", there is only the use in which nothing is missing.
"""

import gc
import importlib.util
import json
import multiprocessing
import sys
import traceback
import warnings
from pathlib import Path

import torch
from torch.testing import assert_close

COMPAT = Path(__file__).parent.parent / "fastexec" / "compat"


def load_alone(name):
    spec = importlib.util.spec_from_file_location(f"fastexec.compat.{name}", COMPAT / f"{name}.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def use_exact():
    import fastexec

    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.GELU())
    jitted = fastexec.jit(model)
    for each in (jitted, torch.compile(model, backend="fastexec")):
        x = torch.randn(2, 3)
        for _ in range(2):
            assert_close(each(x), model(x))
        assert_close(*(torch.autograd.grad(f(x).sum(), model[0].weight) for f in (each, model)))
        fastexec.explain(each)
    with torch.no_grad():
        assert_close(jitted(x.t().contiguous().t()), model(x))
        assert not jitted(x).requires_grad

    @fastexec.custom_op("missing_names::fill", mutates_args=("x",))
    def fill(x: torch.Tensor) -> None:
        x.numpy()[:] = 7

    for each in (fill, fastexec.jit(lambda x: fill(x))):
        x = torch.zeros(2)
        each(x)
        assert (x.tolist(), x._version) == ([7, 7], 1)


def use_compiled():
    import fastexec

    jitted = fastexec.jit(lambda x: x.sin() * 2, compile=True)
    for x in torch.randn(3, 4):
        assert_close(jitted(x), x.sin() * 2)


def attempt(missing, uses, outcomes):
    def look_up(path, instance):
        if path == missing:
            raise AttributeError(path)
        return real_look_up(path, instance)

    torch.set_num_threads(1)  # remakes a pool that the fork lost, before autograd's threads can race to do so
    probe = load_alone("probe")
    real_look_up, probe.look_up, error = probe.look_up, look_up, None
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            for use in uses:
                use()
        except Exception:
            error = traceback.format_exc()
    said = [str(each.message) for each in caught if "is missing here" in str(each.message)]
    outcomes.send({"probed": probe.PROBED, "said": said, "error": error})


def in_a_fork(missing, *uses):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=attempt, args=(missing, uses, theirs))
    process.start()
    theirs.close()
    outcome = ours.recv()
    process.join()
    return outcome


def main():
    torch.set_num_threads(1)
    with load_alone("thunder_import").repaired():
        importlib.import_module("thunder")
    # Or each fork would repeat Dynamo's imports and its set-up.
    torch.compile(lambda x: x.cos() + 1, backend="eager")(torch.ones(4))
    gc.freeze()  # or each fork's first collection copies the whole heap
    whole = in_a_fork(None, use_exact, use_compiled)
    outcomes = {path: in_a_fork(path, use_exact, use_compiled) for path in whole["probed"] if "whole" not in sys.argv}
    print(json.dumps({"whole": whole, "without": outcomes}))


if __name__ == "__main__":
    main()
