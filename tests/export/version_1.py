"""The model in tests/data/version_1.fastexec, which every later release must run. The file is never written again.

Its weights and inputs are formulas, so that eager gives the expected results on any torch. It has most of the kernels,
since their names and settings are part of the format.
"""

import torch
from torch import nn
from torch.nn import functional as F


def waves(*shape, phase=0.0):
    return (torch.arange(torch.Size(shape).numel()) * 1.7 + phase).sin().view(shape)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(10, 8), nn.LayerNorm(8), nn.Linear(8, 4)
        self.image = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, groups=4))
        self.register_buffer("seen", torch.zeros(10))
        for at, each in enumerate(self.parameters()):
            each.data = waves(*each.shape, phase=at)
        self.eval()

    def forward(self, tokens, image):
        self.seen.index_add_(0, tokens, torch.ones(len(tokens)))
        x = self.norm(self.embedding(tokens) + torch.arange(len(tokens))[:, None].cos())[None, None]
        x = F.gelu(self.head(F.scaled_dot_product_attention(x, x, x, is_causal=True)[0, 0])) / len(tokens) ** 0.5
        planes = self.image(image.float() / 255)
        pooled = torch.cat([F.max_pool2d(planes, 2), F.avg_pool2d(planes, 2).flip(1)]).flatten()
        square = pooled[:9].view(3, 3).tanh() + 4 * torch.eye(3)
        summary = [pooled.amax(), pooled.logsumexp(0), pooled.var(), pooled.half().float().mean(), square.det()]
        summary.append(F.cross_entropy(x, tokens % 4))
        if tokens[0] > 4:
            x = x.cumsum(0)
        return x.softmax(-1), torch.stack(summary), pooled.topk(2).values, pooled.argmin(), self.seen


def call(length, first):
    return (torch.arange(length) * 3 + first) % 10, (waves(1, 2, 6, 6, phase=first) * 100 + 100).to(torch.uint8)


EXAMPLES = [call(3, 0), call(5, 7)]
CALLS = [*EXAMPLES, call(1, 9), call(8, 2)]
