"""Cases from torch's own OpInfo and ModuleInfo databases."""

import contextlib
import itertools
import random
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_map_only

from tests.sweeps.observations import Case, autocast, inference_and_autocast, is_dense

OTHER_DTYPES = (torch.float64, torch.int64, torch.bool, torch.bfloat16)
SAMPLES_TO_CHOOSE_FROM = 60
UNINITIALISED = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_"),
}


def _unseeded(function, *args, **kwargs):
    return function(*args, **kwargs)


# The database seeds its random operators itself, in a way that no tracer follows. Every case here is seeded.
for name, module in list(sys.modules.items()):
    if name.startswith("torch.testing._internal") and "wrapper_set_seed" in vars(module):
        module.wrapper_set_seed = _unseeded


def _calling(function):
    return lambda *args, **kwargs: function(*args, **kwargs)


def _consumed(function):
    """What follows a call is recorded for the strides that fake tensors predict."""

    def call(*args, **kwargs):
        result = function(*args, **kwargs)
        results = result if isinstance(result, (tuple, list)) else [result]
        return [each.clone() if isinstance(each, torch.Tensor) else each for each in results]

    return call


def _reversed_in_memory(tensor):
    if not is_dense(tensor) or tensor.ndim < 2:
        return tensor
    order = list(reversed(range(tensor.ndim)))
    return tensor.detach().permute(order).contiguous().permute(order).requires_grad_(tensor.requires_grad)


def _with_gaps(tensor):
    if not is_dense(tensor):
        return tensor
    return torch.stack([tensor.detach()] * 2, -1)[..., 1].requires_grad_(tensor.requires_grad)


def _first(samples):
    """Some generators give up midway, or need a package that is not here."""
    found = []
    with warnings.catch_warnings(), contextlib.suppress(RuntimeError, ImportError):
        warnings.simplefilter("ignore")
        found += itertools.islice(samples(), SAMPLES_TO_CHOOSE_FROM)
    return found


def _picks(chooser, samples, count):
    return chooser.sample(range(len(samples)), min(count, len(samples)))


def _variants(op, dtype, chooser):
    trains = op.supports_autograd and dtype.is_floating_point and dtype in op.supported_backward_dtypes("cpu")
    samples = _first(lambda: op.sample_inputs_func(op, "cpu", dtype, trains))
    function = _calling(op.op)
    inference = {"mode": torch.inference_mode, "has_inference_tensors": chooser.random() < 0.5}
    variants = {
        "plain": (function, None, {}),
        "with gaps": (function, _with_gaps, {}),
        "transposed": (_consumed(op.op), _reversed_in_memory, {}),
        "inference": (function, None, inference),
    }
    if dtype is torch.float32:
        variants["autocast"] = (function, None, {"mode": chooser.choice((autocast, inference_and_autocast))})
    if trains:
        variants["gradients"] = (function, None, {"differentiates": True})
    if op.inplace_variant is not None:
        variants["in place"] = (
            _calling(op.inplace_variant),
            chooser.choice((None, _with_gaps)),
            chooser.choice(({}, inference)),
        )
    for label in variants if dtype is torch.float32 else chooser.sample(list(variants), 3):
        call, relaid, settings = variants[label]
        for at in _picks(chooser, samples, 1):
            args, kwargs = (samples[at].input, *samples[at].args), samples[at].kwargs
            if relaid and "as_strided" not in op.name:  # which reads the memory as it lies
                args = tuple(relaid(each) for each in args)
            name = f"{op.full_name} {str(dtype)[6:]} {label} {at}"
            limits = {"has_values": op.name not in UNINITIALISED, "is_repeatable": op.name != "linalg.lstsq"}
            yield Case(name, call, args, kwargs, **limits, **settings)


def _errors(op, chooser):
    samples = [
        each.sample_input for each in _first(lambda: op.error_inputs_func(op, "cpu") if op.error_inputs_func else ())
    ]
    for at in _picks(chooser, samples, 3):
        sample = samples[at]
        yield Case(f"{op.full_name} error {at}", _calling(op.op), (sample.input, *sample.args), sample.kwargs)


def _chosen(infos, name_of, seed, share, names):
    """Each has the same cases, whichever others are chosen."""
    for info in infos:
        chooser = random.Random(f"{seed} {name_of(info)}")
        if chooser.random() < share and (not names or name_of(info) in names):
            torch.manual_seed(seed)
            yield info, chooser


def operator_cases(seed, share=1.0, names=()):
    """A sample for each variant in float32, and for three of them in another dtype, for a `share` of the operators."""
    for op, chooser in _chosen(op_db, lambda op: op.full_name, seed, share, names):
        supported = op.supported_dtypes("cpu")
        others = [dtype for dtype in OTHER_DTYPES if dtype in supported]
        dtypes = [torch.float32] * (torch.float32 in supported) + chooser.sample(others, min(1, len(others)))
        cases = [case for dtype in dtypes for case in _variants(op, dtype, chooser)]
        yield from [*cases, *_errors(op, chooser)]


def _module_case(info, sample, label, dtype, training, **settings):
    made, given = sample.constructor_input, sample.forward_input
    with warnings.catch_warnings(action="ignore"):
        module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
    args, kwargs = given.args, given.kwargs
    if info.is_lazy:
        module(*args, **kwargs)
    if label.startswith("transposed"):
        args = tree_map_only(torch.Tensor, _reversed_in_memory, args)
    return Case(f"{info.name} {str(dtype)[6:]} {label}", module, args, kwargs, **settings)


def module_cases(seed, share=1.0, names=()):
    variants = (
        ("training", torch.float32, True, {"differentiates": True}),
        ("gradients in eval", torch.float64, False, {"differentiates": True}),
        ("transposed", torch.float32, True, {"mode": torch.no_grad}),
        ("inference", torch.float32, False, {"mode": torch.inference_mode}),
        ("autocast", torch.float32, False, {"mode": inference_and_autocast}),
        ("training under autocast", torch.float32, True, {"mode": autocast, "differentiates": True}),
    )
    for info, chooser in _chosen(module_db, lambda info: info.name, seed, share, names):
        cases = []
        for label, dtype, training, settings in variants:
            given = {"device": "cpu", "dtype": dtype, "requires_grad": True, "training": training}
            samples = [each for each in info.module_inputs_func(info, **given) if each.forward_input is not None]
            for at in _picks(chooser, samples, 1):
                cases.append(_module_case(info, samples[at], f"{label} {at}", dtype, training, **settings))
        yield from cases
