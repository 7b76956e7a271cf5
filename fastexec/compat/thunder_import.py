"""Lets Thunder 0.2.6 be imported on a torch that is newer than it knows."""

import importlib
import importlib.util
import logging
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch

# torch 2.13 dropped named tensors, whose methods Thunder registers while it is imported.
_NAMED_TENSOR_METHODS = ("align_as", "align_to", "has_names", "refine_names", "rename")
#: Thunder imports DTensor by an old name, which also loads all of torch's checkpoints: a third of Thunder's import.
_OLD_NAME, _NEW_NAME = "torch.distributed._tensor", "torch.distributed.tensor"


def _stand_in(name: str) -> Callable[..., NoReturn]:
    def removed(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"torch {torch.__version__} has no {name}")

    removed.__name__ = name
    return removed


def _withdraw(module: types.ModuleType) -> None:
    if sys.modules.get(module.__name__) is module:
        del sys.modules[module.__name__]


def _alias_of_new_name() -> types.ModuleType:
    module = types.ModuleType(_OLD_NAME)
    module.__spec__ = importlib.util.find_spec(_OLD_NAME)

    def attribute(key: str) -> Any:
        if key.startswith("__"):
            raise AttributeError(key)
        _withdraw(module)
        return getattr(importlib.import_module(_NEW_NAME), key)

    vars(module)["__getattr__"] = attribute
    return module


@contextmanager
def quiet() -> Iterator[None]:
    """For the import of any part of Thunder."""
    with ExitStack() as cleanup, warnings.catch_warnings():
        # Thunder warns about GPU libraries that a CPU machine lacks, and about a file that it leaves open.
        warnings.simplefilter("ignore")
        # It also imports torch's extension builder, which logs in a CUDA build that finds no GPU.
        builder = logging.getLogger("torch.utils.cpp_extension")
        cleanup.callback(setattr, builder, "disabled", builder.disabled)
        builder.disabled = True
        yield


@contextmanager
def repaired() -> Iterator[None]:
    """For `import thunder`."""
    import optree

    importlib.import_module("torch._dynamo")  # Thunder would, and Dynamo must not list the stand-ins
    # A failed `import thunder` leaves half of its modules behind, and their registrations.
    for name in [name for name in sys.modules if name.startswith("thunder.")]:
        del sys.modules[name]
    registry: Any = optree.register_pytree_node
    for kind, node in registry.get(namespace="thunder").items():
        if node.namespace == "thunder":
            optree.unregister_pytree_node(kind, namespace="thunder")
    with ExitStack() as cleanup, quiet():
        for name in _NAMED_TENSOR_METHODS:
            if not hasattr(torch.Tensor, name):
                setattr(torch.Tensor, name, _stand_in(name))
                cleanup.callback(delattr, torch.Tensor, name)
        if _OLD_NAME not in sys.modules:
            module = sys.modules[_OLD_NAME] = _alias_of_new_name()
            cleanup.callback(_withdraw, module)
        function = torch.autograd.Function
        if not hasattr(function.apply, "__func__"):  # written in C since torch 2.16
            apply = vars(function)["apply"]
            cleanup.callback(setattr, function, "apply", apply)
            # Other threads may be using it.
            forward = classmethod(lambda cls, /, *args, **kwargs: apply.__get__(None, cls)(*args, **kwargs))
            function.apply = forward  # type: ignore[method-assign, assignment]
        yield
        sys.modules["thunder"].get_all_executors()
    if _NEW_NAME in sys.modules:  # Thunder goes on reading the old name
        vars(torch.distributed).setdefault("_tensor", sys.modules[_NEW_NAME])


def after_thunder(name: str) -> types.ModuleType:
    """Import a module of ours that needs Thunder. Threads must take the locks of the two in one order."""
    importlib.import_module("thunder")
    return importlib.import_module(f"fastexec.{name}")
