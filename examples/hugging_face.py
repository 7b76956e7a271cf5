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


def fine_tuning_step(model, batch):
    """The loss and the gradients, with the same dropout each time."""
    torch.manual_seed(0)
    model.zero_grad()
    loss = model(**batch, labels=torch.tensor([1])).loss
    loss.backward()
    return [loss.detach(), *(parameter.grad for parameter in model.parameters())]


def check_classifier(model, batches, backend):
    compiled = check_encoder(model, batches[:1], backend)
    expected = fine_tuning_step(model.train(), batches[0])
    torch.testing.assert_close(fine_tuning_step(compiled, batches[0]), expected, rtol=1e-3, atol=1e-4)
    return compiled


def generate(model, batch):
    """Greedy decoding, with the cache that grows by a token at a time."""
    settings = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(**batch, **settings)


def check_generation(model, batches, backend):
    expected = generate(model.eval(), batches[1])
    model.forward = torch.compile(model.forward, backend=backend)
    assert torch.equal(generate(model, batches[1]), expected)
    return model.forward


def batches_for(tokenizer):
    return [dict(tokenizer(text, return_tensors="pt", return_token_type_ids=False)) for text in TEXTS]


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
        batches, started = batches_for(AutoTokenizer.from_pretrained(name)), time.perf_counter()
        check(loader.from_pretrained(name, dtype=torch.float32), batches, backend)
        print(f"{name} equals eager on {backend} ({time.perf_counter() - started:.0f} s)", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
