"""The examples, with cut-down models in place of the published ones."""

import pytest
import torch
import transformers

import fastexec
from examples import decode, demo, hugging_face, train

SMALL = {"vocab_size": 99, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
GPT2 = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, initializer_range=0.3, **SMALL)
CONFIGS = [
    transformers.BertConfig(**LAYERS, **SMALL),
    transformers.DistilBertConfig(dim=32, n_layers=1, n_heads=2, hidden_dim=48, **SMALL),
    GPT2,
    transformers.LlamaConfig(num_key_value_heads=1, initializer_range=0.3, **LAYERS, **SMALL),
]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def batch(length):
    return {"input_ids": torch.randint(3, 99, (1, length)), "attention_mask": torch.ones(1, length, dtype=torch.long)}


@pytest.mark.parametrize("backend", ["fastexec", "fastexec_compile"])
@pytest.mark.parametrize("index", range(4), ids=[config.model_type for config in CONFIGS])
def test_hugging_face(index, backend):
    loader, check = list(hugging_face.MODELS.values())[index]
    report = fastexec.explain(check(loader.from_config(CONFIGS[index]), [batch(5), batch(7), batch(4)], backend))
    assert "natively, 0 by torch.compile, 0 lean, 0 by fallback" in report
    assert "operation by operation" not in report


@torch.no_grad()
def test_demo(capsys):
    demo.small_policy()
    demo.sentence_encoder(transformers.AutoModel.from_config(CONFIGS[0]).eval(), batch(5))
    assert capsys.readouterr().out.count("speed against eager") == 2


def test_decode(capsys):
    tokens = decode.run(transformers.AutoModelForCausalLM.from_config(GPT2).eval(), [5, 9, 23], 10)
    assert len(tokens) == 10 and len(set(tokens)) > 2
    assert "tokens a second" in capsys.readouterr().out


def test_train(capsys):
    train.main(steps=40)
    assert capsys.readouterr().out.count("loss") == 3
