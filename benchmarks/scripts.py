"""Three short scripts, to be timed as whole processes: `python -m benchmarks.scripts NAME ROUTE FILE`.

ROUTE is `eager` or `jit`. The script's result is saved to FILE, and a last line says whether it has imported Thunder.
"""

import sys

import torch

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPES = ((1, 9), (1, 14), (4, 23), (2, 31), (1, 40), (8, 17), (3, 52), (1, 6))
PROMPTS = ("The capital of France is", "Write a short poem about the sea.", "List three uses of a paper clip, please.")


def minilm(wrap):
    """MiniLM on eight shapes of batch and length."""
    from transformers import AutoModel

    model = wrap(AutoModel.from_pretrained(MINILM).eval())
    with torch.no_grad():
        batches = [torch.randint(1000, 20000, shape) for shape in SHAPES]
        results = [model(input_ids=each, attention_mask=torch.ones_like(each)).last_hidden_state for each in batches]
    return torch.cat([each.flatten() for each in results])


def sac(wrap):
    """Twelve updates of SAC."""
    from benchmarks.jobs import sac_update

    step, args, state = sac_update()
    step = wrap(step)
    for _ in range(12):
        step(*args)
    return torch.cat([each.detach().flatten() for each in state()])


def smollm(wrap):
    """SmolLM2-135M in float32: three replies of 12 tokens."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    model = wrap(AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).eval())
    settings = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    return torch.cat([model.generate(**tokenizer(each, return_tensors="pt"), **settings)[0] for each in PROMPTS])


SCRIPTS = {script.__name__: script for script in (minilm, sac, smollm)}


def with_jit(function):
    import fastexec

    return fastexec.jit(function, compile=True, strict=True)


if __name__ == "__main__":
    name, route, file = sys.argv[1:]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.save(SCRIPTS[name](with_jit if route == "jit" else lambda function: function), file)
    print("with Thunder" if "thunder" in sys.modules else "without Thunder")
