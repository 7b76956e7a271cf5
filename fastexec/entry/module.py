"""What jitting a module returns: the model itself, as far as anyone can tell, with a faster call."""

import contextlib
import copy
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fastexec.compat import thunder_marks, torch_modules
from fastexec.entry.methods import on_double


class Overrides(dict[str, Any]):
    """The members that transforms have replaced, by name. Any other name gives the model's own, as it is now."""

    def __init__(self, own_member: Callable[[str], Any]) -> None:
        self._own_member = own_member

    def __missing__(self, name: str) -> Any:
        try:
            return self._own_member(name)
        except AttributeError:
            raise KeyError(name) from None


def _on_model(name: str) -> Callable[..., Any]:
    """The model's class may override the method. Thunder's version serves where transforms replaced members."""

    def method(self: "JittedModule", *args: Any, **kwargs: Any) -> Any:
        model, *overrides = thunder_marks.module_parts(self)
        if any(overrides) and name in vars(JittedModule.__bases__[0]):
            with self.all_members_listed():
                result = getattr(super(JittedModule, self), name)(*args, **kwargs)
                return iter(list(result)) if name.startswith("named_") else result
        result = getattr(model, name)(*args, **kwargs)
        return self if result is model else result

    method.__name__ = name
    return method


class JittedModule(torch.nn.Module):
    """Its `__dict__` is the model's, so parameters, hooks, attributes and modes are shared and cannot go stale.

    Its base becomes ThunderModule when Thunder is imported; see api/registration.py.
    """

    # As a slot, `__call__` reaches the entry with no Python frame in between.
    __slots__ = (
        *thunder_marks.MODULE_SLOTS,
        *thunder_marks.MARK_SLOTS,
        "__call__",
        "fastexec_add_thunder",
        "fastexec_rebuild",
        "fastexec_listing",
        "fastexec_watched",
    )

    def __init__(self, model: torch.nn.Module, entry: Callable[..., Any], rebuild: Callable[..., Any]) -> None:
        object.__setattr__(self, "__dict__", vars(model))
        thunder_marks.fill_module(self, model, entry, Overrides(model.get_parameter), Overrides(model.get_buffer))
        self.fastexec_listing = False
        self.fastexec_watched = set[tuple[Any, ...]]()  # the ways in which its other methods have been called
        self.__call__, self.fastexec_rebuild = entry, rebuild

    def __getattr__(self, name: str) -> Any:
        if name in (*thunder_marks.MARK_SLOTS, *thunder_marks.MODULE_METHODS):
            self.fastexec_add_thunder()
            return object.__getattribute__(self, name)
        if name in JittedModule.__slots__:
            raise AttributeError(name)
        if name == thunder_marks.INTERPRET_AS:
            return getattr(thunder_marks.python_entry(self), name)
        model = thunder_marks.module_parts(self)[0]
        found = getattr(model, name)
        return on_double(found, self) if type(found) is types.MethodType and found.__self__ is model else found

    def __setattr__(self, name: str, value: Any) -> None:
        if name in JittedModule.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(thunder_marks.module_parts(self)[0], name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy is jitted afresh, with the same options."""
        model, parameters, buffers = thunder_marks.module_parts(self)
        return self.fastexec_rebuild, (model,), (dict(parameters), dict(buffers))

    def __setstate__(self, state: Any) -> None:
        for table, saved in zip(thunder_marks.module_parts(self)[1:], state, strict=True):
            table.update(saved)

    def __deepcopy__(self, memo: dict[int, Any]) -> "JittedModule":
        rebuild, (model,), state = self.__reduce_ex__(None)
        memo[id(self)] = twin = rebuild(copy.deepcopy(model, memo))
        twin.__setstate__(copy.deepcopy(state, memo))
        return twin

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return thunder_marks.python_entry(self)(*args, **kwargs)

    def __repr__(self) -> str:
        return f"JittedModule({thunder_marks.module_parts(self)[0]!r})"

    @contextlib.contextmanager
    def all_members_listed(self) -> Iterator[None]:
        """Thunder's code expects its tables to hold every member. Afterwards only real overrides stay."""
        if self.fastexec_listing:
            yield
            return
        self.fastexec_listing = True
        model, parameters, buffers = thunder_marks.module_parts(self)
        for table, members in ((parameters, model.named_parameters), (buffers, model.named_buffers)):
            everything = dict(members()) | table
            table.clear()
            table.update(everything)
        try:
            yield
        finally:
            self.fastexec_listing = False
            listed = (each(remove_duplicate=False) for each in (model.named_parameters, model.named_buffers))
            for name, member in itertools.chain(*listed):
                for table in (parameters, buffers):
                    if table.get(name) is member:
                        del table[name]

    def load_original_state_dict(self, state_dict: dict[str, Any]) -> None:
        thunder_marks.stats_of(self)  # which imports Thunder
        with self.all_members_listed():
            super().load_original_state_dict(state_dict)  # type: ignore[misc]

    train = _on_model("train")
    state_dict = _on_model("state_dict")
    load_state_dict = _on_model("load_state_dict")
    named_parameters = _on_model("named_parameters")
    named_buffers = _on_model("named_buffers")


def _convert(self: JittedModule, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> JittedModule:
    model, parameters, buffers = thunder_marks.module_parts(self)
    getattr(model, torch_modules.CONVERT)(fn, recurse)
    with torch.no_grad():
        for parameter in parameters.values():
            parameter.data = fn(parameter)
        buffers.update({name: fn(buffer) for name, buffer in buffers.items()})
    return self


thunder_marks.JITTED_CLASSES.append(JittedModule)
setattr(JittedModule, torch_modules.CONVERT, _convert)
setattr(JittedModule, torch_modules.LOAD_AS_CHILD, _on_model(torch_modules.LOAD_AS_CHILD))
