"""The model in tests/data/version_1_layers.fastexec, which has the kernels for whole layers and Fourier transforms.

As with version_1.py, whose calls it takes, every later release must run the file, and it is never written again.
"""

import torch
from torch import nn

from tests.export.version_1 import waves
from tests.kernels.test_int8 import dynamic, weight_only

KERNELS = (
    *("planar_convolution", "planar_max_pool", "channels_last_convolution", "max_pool", "int8_linear", "fourier"),
    *("upsample_nearest", "upsample_linear", "pad_reflecting", "pad_replicating"),
)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.planar = nn.Sequential(
            *(nn.Upsample(scale_factor=3), nn.ReflectionPad2d(1), nn.Conv2d(2, 4, 3), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.ConvTranspose2d(4, 2, 2, 2), nn.ReplicationPad2d(1)),
        )
        self.stem = nn.Sequential(nn.Conv2d(2, 16, 5, stride=2), nn.ReLU6())
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1, groups=16))
        self.head = nn.Sequential(nn.MaxPool2d(3, 2), nn.ConvTranspose2d(16, 2, 3, 2, 1))
        for at, each in enumerate(self.parameters()):
            each.data = waves(*each.shape, phase=at) / each[0].numel() ** 0.5
        self.register_buffer("weight", (waves(64, 40) * 127).to(torch.int8))
        self.register_buffer("scales", waves(64, 1) / 200 + 0.01)
        self.register_buffer("levels", torch.arange(40) % 7 - 3.0)
        self.eval()

    def forward(self, tokens, image):
        x = self.stem(self.planar(image.float() / 255))
        x = self.head(self.block(x) + x)
        # Whole numbers up to 127.5 are their own quantized values, so no rounding can go another way.
        rows = torch.cat([tokens[:, None] * self.levels[1:], torch.full_like(tokens[:, None], -255) / 2], 1)
        spectrum = torch.fft.rfft(x[0, 0])
        return x, torch.fft.irfft(spectrum), *(each(rows, self.weight, self.scales) for each in (dynamic, weight_only))
