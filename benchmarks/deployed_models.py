"""Vision and audio models at batch 1, with random weights. Each function returns the model and its arguments."""

import itertools

import torch
import torch.nn.functional as F
import transformers
from torch import nn


def for_inference(model, *args):
    """The weights keep the input alive through many layers, and no BatchNorm is the identity."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.8, 1.2)
            nn.init.uniform_(layer.running_var, 0.7, 1.5)
            nn.init.normal_(layer.running_mean, std=0.1)
        elif isinstance(layer, nn.Linear):
            layer.reset_parameters()
    return model.eval(), args


def unit(inputs, outputs, size, *activation, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), *activation)


class Shortcut(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Logits(nn.Module):
    def __init__(self, classifier):
        super().__init__()
        self.classifier = classifier

    def forward(self, image):
        return self.classifier(image).logits


def classifier(name, **settings):
    config = getattr(transformers, f"{name}Config")(num_labels=1000, **settings)
    model = getattr(transformers, f"{name}ForImageClassification")(config)
    return for_inference(Logits(model), torch.randn(1, 3, 224, 224))


def resnet18():
    return classifier("ResNet", layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])


def mobilenet_v2():
    return classifier("MobileNetV2", tf_padding=False)


class Atari(nn.Module):
    """The network of DQN, with the two heads of an actor and a critic."""

    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential()
        for settings in (4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1):
            self.trunk.extend([nn.Conv2d(*settings), nn.ReLU()])
        self.hidden, self.actor, self.critic = nn.Linear(3136, 512), nn.Linear(512, 6), nn.Linear(512, 1)

    def forward(self, frames):
        hidden = self.hidden(self.trunk(frames.float() / 255).flatten(1)).relu()
        return self.actor(hidden), self.critic(hidden)


def atari():
    return for_inference(Atari(), torch.randint(256, (1, 4, 84, 84), dtype=torch.uint8))


class Level(nn.Module):
    """One level of a U-Net, around the levels below it."""

    def __init__(self, inputs, width, *below):
        super().__init__()
        self.before = nn.Sequential(unit(inputs, width, 3, nn.ReLU()), unit(width, width, 3, nn.ReLU()))
        self.inner = None
        if below:
            self.inner = nn.Sequential(nn.MaxPool2d(2), Level(width, *below), nn.ConvTranspose2d(below[0], width, 2, 2))
            self.after = nn.Sequential(unit(2 * width, width, 3, nn.ReLU()), unit(width, width, 3, nn.ReLU()))

    def forward(self, x):
        x = self.before(x)
        return x if self.inner is None else self.after(torch.cat([x, self.inner(x)], 1))


def unet():
    return for_inference(nn.Sequential(Level(3, 16, 32, 64, 128), nn.Conv2d(16, 2, 1)), torch.randn(1, 3, 96, 96))


def resnet50():
    return classifier("ResNet")


def efficientnet_b0():
    return classifier("EfficientNet", width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, image_size=224)


def super_resolution():
    """ESPCN."""
    layers = nn.Conv2d(1, 64, 5, padding=2), nn.Tanh(), nn.Conv2d(64, 32, 3, padding=1), nn.Tanh()
    return for_inference(
        nn.Sequential(*layers, nn.Conv2d(32, 9, 3, padding=1), nn.PixelShuffle(3)), torch.randn(1, 1, 96, 96)
    )


class Split(nn.Module):
    """A stage of a detector of the YOLO family, of which half the channels pass a residual block."""

    def __init__(self, inputs, width):
        super().__init__()
        half = width // 2
        self.enter = nn.Sequential(unit(inputs, width, 3, nn.SiLU(), stride=2), unit(width, width, 1, nn.SiLU()))
        self.block = Shortcut(unit(half, half, 3, nn.SiLU()), unit(half, half, 3, nn.SiLU()))
        self.leave = unit(3 * half, width, 1, nn.SiLU())

    def forward(self, x):
        first, second = self.enter(x).chunk(2, 1)
        return self.leave(torch.cat([first, second, self.block(second)], 1))


def detector():
    stages = itertools.starmap(Split, itertools.pairwise((16, 32, 64, 128, 256)))
    head = nn.Upsample(scale_factor=2), unit(256, 64, 3, nn.SiLU()), nn.Conv2d(64, 85, 1)
    return for_inference(
        nn.Sequential(unit(3, 16, 3, nn.SiLU(), stride=2), *stages, *head), torch.randn(1, 3, 256, 256)
    )


class VoiceDetector(nn.Module):
    """Of the size of Silero's: 32 ms of audio go through a learned spectrogram, four convolutions and an LSTM."""

    def __init__(self):
        super().__init__()
        self.spectrogram, self.encoder = nn.Conv1d(1, 258, 256, stride=128, bias=False), nn.Sequential()
        for inputs, outputs, stride in [(129, 128, 1), (128, 64, 2), (64, 64, 2), (64, 128, 1)]:
            self.encoder.extend([nn.Conv1d(inputs, outputs, 3, stride, padding=1), nn.ReLU()])
        self.cell, self.head = nn.LSTMCell(128, 128), nn.Linear(128, 1)

    def forward(self, audio, h, c):
        parts = self.spectrogram(F.pad(audio, (0, 64), mode="reflect")).unflatten(1, (2, 129))
        h, c = self.cell(self.encoder(parts.square().sum(1).sqrt())[..., 0], (h, c))
        return self.head(h.relu()).sigmoid(), h, c


def voice_detector():
    return for_inference(VoiceDetector(), torch.randn(1, 1, 576), torch.zeros(1, 128), torch.zeros(1, 128))


class Denoiser(nn.Module):
    """Of the size of RNNoise: the last five spectra go through two convolutions and two GRU layers, and give gains."""

    def __init__(self):
        super().__init__()
        self.context = nn.Sequential(nn.Conv1d(161, 128, 3), nn.BatchNorm1d(128), nn.PReLU(), nn.Conv1d(128, 128, 3))
        self.memory, self.head = nn.GRU(128, 128, num_layers=2), nn.Linear(128, 161)

    def forward(self, spectrum, earlier, state):
        frames = torch.cat([earlier, torch.log(spectrum + 1e-6).unsqueeze(2)], 2)
        features, state = self.memory(self.context(frames).tanh().permute(2, 0, 1), state)
        return self.head(features[0]).sigmoid() * spectrum, frames[:, :, 1:], state


def denoiser():
    return for_inference(Denoiser(), torch.rand(1, 161), torch.zeros(1, 161, 4), torch.zeros(2, 1, 128))


def keyword_spotter():
    """Five residual blocks of causal, dilated convolutions over 100 frames."""

    def causal(gap):
        return nn.ZeroPad1d((2 * gap, 0)), nn.Conv1d(64, 64, 3, dilation=gap), nn.ReLU()

    model = nn.Sequential(nn.Conv1d(40, 64, 1))
    for gap in 1, 2, 4, 8, 16:
        model.extend([Shortcut(*causal(gap), *causal(gap)), nn.ReLU()])
    model.extend([nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 12)])
    return for_inference(model, torch.randn(1, 40, 100))


#: By the title of their table.
MODELS = {
    "vision": (resnet18, mobilenet_v2, atari, unet),
    "other vision": (resnet50, efficientnet_b0, super_resolution, detector),
    "audio": (voice_detector, denoiser, keyword_spotter),
}
