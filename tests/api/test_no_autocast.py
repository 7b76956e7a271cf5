import threading

import pytest
import torch

import fastexec
from fastexec.compat.autocast_flags import AUTOCAST_DEVICES, find_flags


def enabled():
    return [device for device in AUTOCAST_DEVICES if torch.is_autocast_enabled(device)]


@pytest.mark.parametrize("device", AUTOCAST_DEVICES)
def test_switches_off_and_restores_each_device_type(device):
    wrapped = fastexec.no_autocast(enabled)
    torch.set_autocast_enabled(device, True)
    assert (wrapped(), enabled()) == ([], [device])
    torch.set_autocast_enabled(device, False)
    assert (wrapped(), enabled()) == ([], [])


def test_reads_the_state_at_the_call_and_not_at_decoration():
    with torch.autocast("cpu"):
        wrapped = fastexec.no_autocast(lambda a, *, b: a @ b)
        assert wrapped(torch.ones(2, 2), b=torch.ones(2, 2)).dtype == torch.float32
    wrapped(torch.ones(2, 2), b=torch.ones(2, 2))
    assert enabled() == []


@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
def test_wrapping_inside_torch_compile():
    compiled = torch.compile(lambda x: (fastexec.no_autocast(torch.mm)(x, x), x @ x), backend="fastexec")
    for on, dtype in [(False, torch.float32), (True, torch.bfloat16)] * 2:
        with torch.autocast("cpu", enabled=on):
            assert [each.dtype for each in compiled(torch.ones(2, 2))] == [torch.float32, dtype]


def test_restores_after_an_exception():
    with torch.autocast("cpu", dtype=torch.float16):
        with pytest.raises(ZeroDivisionError):
            fastexec.no_autocast(lambda: 1 / 0)()
        assert (enabled(), torch.get_autocast_dtype("cpu")) == (["cpu"], torch.float16)


def test_each_thread_has_its_own_state():
    wrapped, seen = fastexec.no_autocast(enabled), []

    def work():
        with torch.autocast("cpu"), torch.inference_mode():
            seen.extend([wrapped(), enabled()])

    wrapped()
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [[], ["cpu"]]


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_both_ways_to_read_the_flags(platform):
    flags, bits = find_flags(platform)
    for device, bit in zip(AUTOCAST_DEVICES, bits, strict=True):
        for on in (True, False):
            torch.set_autocast_enabled(device, on)
            assert bool(flags.word.value & bit) == on
