"""Token-by-token decoding with distilgpt2's weights. A mutable custom op writes the static KV cache.

python -m examples.decode
"""

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastexec
from examples.timing import best_seconds

import thunder

DISTILGPT2 = "distilbert/distilgpt2"


@fastexec.custom_op("decode::write_cache", mutates_args=("keys", "values"))
def write_cache(keys: Tensor, values: Tensor, key: Tensor, value: Tensor, position: Tensor) -> None:
    keys.index_copy_(2, position, key)
    values.index_copy_(2, position, value)


class Block(nn.Module):
    def __init__(self, width, heads, length):
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, heads, length, width // heads), persistent=False)

    def forward(self, x, position, mask):
        query, key, value = self.qkv(self.attention_norm(x)).view(3, 1, self.heads, 1, -1)
        write_cache(self.keys, self.values, key, value, position)
        x = x + self.mix(F.scaled_dot_product_attention(query, self.keys, self.values, mask).reshape(1, -1))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))


class Decoder(nn.Module):
    """One step of GPT-2. The position is a tensor, so one compilation serves all positions."""

    def __init__(self, config, length):
        super().__init__()
        self.length = length
        self.tokens = nn.Embedding(config.vocab_size, config.n_embd)
        self.positions = nn.Embedding(config.n_positions, config.n_embd)
        self.blocks = nn.ModuleList(Block(config.n_embd, config.n_head, length) for _ in range(config.n_layer))
        self.norm = nn.LayerNorm(config.n_embd)

    def forward(self, token, position):
        x = self.tokens(token) + self.positions(position)
        mask = (torch.arange(self.length, device=position.device) <= position)[None]
        for block in self.blocks:
            x = block(x, position, mask)
        return F.linear(self.norm(x), self.tokens.weight).argmax(-1)


def decoder_from(reference, length=64):
    """A Decoder with the weights of transformers' GPT-2 model `reference`."""
    names = {"wte": "tokens", "wpe": "positions", "h": "blocks", "ln_f": "norm", "ln_1": "attention_norm"}
    names |= {"ln_2": "mlp_norm", "c_attn": "qkv", "attn_out": "mix", "c_fc": "up", "c_proj": "down"}
    state = {}
    for key, weight in reference.transformer.state_dict().items():
        parts = key.replace("attn.c_proj", "attn_out").split(".")
        is_transposed = key.startswith("h.") and weight.dim() == 2
        state[".".join(names.get(part, part) for part in parts if part not in ("attn", "mlp"))] = (
            weight.t() if is_transposed else weight
        )
    decoder = Decoder(reference.config, length)
    decoder.load_state_dict(state)
    return decoder.eval()


def generation(step, prompt, count):
    """A function that returns the `count` greedy tokens that follow `prompt`. Its inputs are made here, once."""
    given = [torch.tensor([token]) for token in prompt]
    positions = [torch.tensor([position]) for position in range(len(prompt) + count - 1)]

    @torch.no_grad()
    def generate():
        tokens = list(given)
        for at, position in enumerate(positions):
            following = step(tokens[at], position)
            if at == len(tokens) - 1:
                tokens.append(following)
        return [token.item() for token in tokens[len(prompt) :]]

    return generate


def routes_for(decoder):
    return {
        "eager": decoder,
        "torch.compile": torch.compile(decoder),
        "fastexec": fastexec.jit(decoder, strict=True),
        "fastexec, compiled": fastexec.jit(decoder, compile=True, strict=True),
    }


def reference_tokens(reference, prompt, count):
    given = torch.tensor([prompt])
    settings = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0}
    return reference.generate(given, attention_mask=torch.ones_like(given), **settings)[0, len(prompt) :].tolist()


def run(reference, prompt, count):
    """Check each route against transformers, print its speed, and return the tokens."""
    expected = reference_tokens(reference, prompt, count)
    routes = routes_for(decoder_from(reference))
    calls = {name: generation(step, prompt, count) for name, step in routes.items()}
    for name, call in calls.items():
        print(f"checking {name} against transformers", flush=True)
        assert call() == expected
    assert thunder.cache_misses(routes["fastexec, compiled"]) == 1
    seconds = best_seconds(calls, 3)
    rows = [(name, (len(prompt) + count - 1) / each) for name, each in seconds.items()]
    print(tabulate(rows, headers=("route", "tokens a second"), floatfmt=".1f"))
    return expected


def main():
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(DISTILGPT2)
    prompt = tokenizer.encode("The history of the bicycle begins")
    print(tokenizer.decode(prompt + run(AutoModelForCausalLM.from_pretrained(DISTILGPT2).eval(), prompt, 24)))


if __name__ == "__main__":
    main()
