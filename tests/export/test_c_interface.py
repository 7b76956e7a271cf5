import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import fastexec
from examples import pendulum

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


def test_a_policy_from_python_holds_the_pendulum_in_c(capsys):
    pendulum.main()
    in_c, in_python = map(float, re.findall(r"the angle is (\S+)", capsys.readouterr().out))
    assert abs(in_c) < 0.1 and in_c == pytest.approx(in_python, abs=1e-3)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc" or "LD_PRELOAD" in os.environ, reason="it counts glibc's mallocs")
def test_each_function_and_that_a_steady_call_allocates_nothing(tmp_path):
    identity, count = torch.eye(256), torch.zeros((), dtype=torch.long)

    def step(x):
        count.add_(1)
        return x @ identity + (-2 if x.mean() > 0.5 else 1), count

    fastexec.export(step, [(torch.zeros(2, 256),), (torch.zeros(3, 256),)]).save(tmp_path / "step")
    with pytest.warns(fastexec.ExportWarning):
        fastexec.export(lambda: torch.rand(2), [()]).save(tmp_path / "random")
    binary = pendulum.build(Path(__file__).with_name("interface.c"), tmp_path)
    done = subprocess.run([binary, "step", "random"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr, done.returncode) == ("done\n", "", 0)
