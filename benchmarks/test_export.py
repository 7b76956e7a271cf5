"""An exported file beside ONNX Runtime: how soon a new process has its first result, and with how much memory."""

import compileall
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import huggingface_hub
import numpy
import pytest
import torch
from torch import nn
from transformers import AutoModel, MobileNetV2Config, MobileNetV2ForImageClassification

import fastexec
from benchmarks.deployed_models import VoiceDetector
from benchmarks.peers import AsModule
from benchmarks.serving_peers import MINILM_ONNX
from examples.demo import MINILM

ROUNDS = 11


def voice_detector():
    return VoiceDetector().eval(), [(torch.randn(1, 1, 576), torch.zeros(1, 128), torch.zeros(1, 128))], None


def mobilenet():
    model = MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1000)).eval()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)  # or the input fades out, and any result would pass

    def classify(image):
        return model(image).logits

    return classify, [(torch.randn(1, 3, 224, 224),)], None


def minilm():
    """Both files take any batch and length."""
    model = AutoModel.from_pretrained(MINILM).eval()

    def encode(tokens, mask, types):
        return model(input_ids=tokens, attention_mask=mask, token_type_ids=types).last_hidden_state

    batches = [torch.randint(1000, 20000, shape) for shape in ((1, 9), (2, 16))]
    examples = [(each, torch.ones_like(each), torch.zeros_like(each)) for each in batches]
    return encode, examples, huggingface_hub.hf_hub_download(MINILM_ONNX, "onnx/model.onnx")


def first_result(route, model, folder, expected):
    command = [sys.executable, Path(__file__).with_name("first_result.py"), route, model, folder]
    started = time.perf_counter()
    megabytes = float(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)
    seconds = time.perf_counter() - started
    torch.testing.assert_close(torch.from_numpy(numpy.load(folder / "result.npy")), expected, rtol=1e-3, atol=1e-3)
    return {"s": seconds, "MB": megabytes}


@pytest.mark.parametrize("make", [voice_detector, mobilenet, minilm], ids=lambda make: make.__name__)
@torch.no_grad()
def test_first_result(record, with_exported, tmp_path, make):
    """From the start of Python to its exit, on one thread, with the files in the system's cache."""
    compileall.compile_dir(Path(fastexec.__file__).parent, quiet=1)  # as pip does when it installs a package
    function, examples, onnx_file = make()
    files = {"fastexec": tmp_path / "model.fastexec"}
    fastexec.export(function, examples, strict=True).save(files["fastexec"])
    if with_exported:
        files["onnxruntime"] = onnx_file or tmp_path / "model.onnx"
    if with_exported and not onnx_file:
        exported = torch.onnx.export(AsModule(function).eval(), examples[0], dynamo=True, verbose=False)
        exported.save(files["onnxruntime"])
    for at, tensor in enumerate(examples[0]):
        numpy.save(tmp_path / f"{at}.npy", tensor.numpy())
    results = function(*examples[0])
    expected = results[0] if isinstance(results, tuple) else results

    def measure():
        figures = defaultdict(list)
        for _ in range(ROUNDS):
            for route, file in files.items():
                for unit, figure in first_result(route, file, tmp_path, expected).items():
                    figures[f"{'ONNX Runtime' if route == 'onnxruntime' else route}, {unit}"].append(figure)
        return {name: median(each) for name, each in figures.items()}

    record(f"first result of an exported file/{make.__name__}", "", measure)
