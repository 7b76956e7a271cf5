"""One cheap read that tells whether autocast is on for any device type.

`torch._C._is_any_autocast_enabled` misses mps and maia, and asking for each device type costs ten times
what a call does. All the flags are bits of one thread-local word in libc10, which is read here.
"""

import ctypes
import functools
import sys
import threading
from pathlib import Path

import torch

from fastexec.compat.probe import probe

_list_devices = probe("torch._C:_autocast_supported_devices", without="autocast is followed on known devices only")
_KNOWN_DEVICES = ("cpu", "cuda", "mps", "xpu", "hpu", "xla", "mtia", "maia", "ipu", "privateuseone")
AUTOCAST_DEVICES: tuple[str, ...] = tuple(_list_devices()) if _list_devices else _KNOWN_DEVICES
_SYMBOL = "_ZN3c104impl26raw_local_dispatch_key_setE"  # two words: included keys, then excluded keys


class _DispatchKeys(threading.local):
    def __init__(self, library: ctypes.CDLL) -> None:
        # The dynamic linker resolves a thread-local symbol for the thread that asks.
        included = ctypes.c_uint64.in_dll(library, _SYMBOL)
        self.word = ctypes.c_uint64.from_address(ctypes.addressof(included) + ctypes.sizeof(included))


class _AskEachDevice:
    @property
    def word(self) -> ctypes.c_uint64:
        return ctypes.c_uint64(sum(torch.is_autocast_enabled(each) << at for at, each in enumerate(AUTOCAST_DEVICES)))


def _bit_of(device: str, keys: _DispatchKeys) -> int:
    was_enabled = torch.is_autocast_enabled(device)
    torch.set_autocast_enabled(device, True)
    on = keys.word.value
    torch.set_autocast_enabled(device, False)
    off = keys.word.value
    torch.set_autocast_enabled(device, was_enabled)
    return on & ~off


def find_flags(platform: str = sys.platform) -> tuple[_DispatchKeys | _AskEachDevice, list[int]]:
    """Return `flags` and, for each device type, the bits of `flags.word.value` that are set when it has autocast on."""
    if platform == "linux":
        try:
            keys = _DispatchKeys(ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so")))
        except (OSError, ValueError):
            return find_flags("")
        bits = [_bit_of(device, keys) for device in AUTOCAST_DEVICES]
        if all(bits):
            return keys, bits
    return _AskEachDevice(), [1 << at for at in range(len(AUTOCAST_DEVICES))]


flags, _bits = find_flags()
AUTOCAST_MASK = sum(set(_bits))


@functools.cache
def devices_in(word: int) -> tuple[str, ...]:
    return tuple(device for device, bit in zip(AUTOCAST_DEVICES, _bits, strict=True) if word & bit)
