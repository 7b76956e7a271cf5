"""Runs four Hugging Face models, unpatched, through a backend, and checks each against eager.

python -m examples.hugging_face [fastexec | fastexec_compile]
"""

import sys
import time

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

TEXTS = ("A short query.", "This film was a delight from start to finish.", "Nothing about it worked for me.")


def check_encoder(model, batches, backend):
    """Inputs of several lengths."""
    compiled = torch.compile(model.eval(), backend=backend)
    with torch.no_grad():
        for batch in batches:
            torch.testing.assert_close(compiled(**batch)[0], model(**batch)[0], rtol=1e-4, atol=1e-4)
    return compiled


def check_classifier(model, batches, backend):
    """A forward pass, then the loss and gradients of a fine-tuning step, dropout included."""
    compiled = check_encoder(model, batches[:1], backend)
    model.train()
    results = []
    for route in (model, compiled):
        torch.manual_seed(0)
        model.zero_grad()
        loss = route(**batches[0], labels=torch.tensor([1])).loss
        loss.backward()
        results.append([loss.detach(), *(parameter.grad for parameter in model.parameters())])
    torch.testing.assert_close(results[1], results[0], rtol=1e-3, atol=1e-4)
    return compiled


def check_generation(model, batches, backend):
    """Greedy decoding with a static cache."""
    settings = {"max_new_tokens": 12, "do_sample": False, "cache_implementation": "static", "pad_token_id": 0}
    settings |= {"eos_token_id": None, **batches[1]}
    expected = model.eval().generate(**settings)
    model.forward = torch.compile(model.forward, backend=backend)
    assert torch.equal(model.generate(**settings), expected)
    return model.forward


MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": (AutoModel, check_encoder),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        AutoModelForSequenceClassification,
        check_classifier,
    ),
    "distilbert/distilgpt2": (AutoModelForCausalLM, check_generation),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (AutoModelForCausalLM, check_generation),
}


def main(backend="fastexec"):
    for name, (loader, check) in MODELS.items():
        torch.compiler.reset()
        tokenizer, started = AutoTokenizer.from_pretrained(name), time.perf_counter()
        batches = [dict(tokenizer(text, return_tensors="pt", return_token_type_ids=False)) for text in TEXTS]
        check(loader.from_pretrained(name, dtype=torch.float32), batches, backend)
        print(f"{name} equals eager on {backend} ({time.perf_counter() - started:.0f} s)", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
