import copy
import inspect

import torch

import fastexec


def exported_like_eager(fn, examples, others=(), *, rtol=1e-4, atol=1e-5, **options):
    """Export, and compare with eager on the examples and on other calls, in turn, as a module with state needs."""
    program = fastexec.export(fn, examples, **options)
    eager = copy.deepcopy(fn)
    for args in [*examples, *others]:
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        with torch.no_grad():
            expected = eager(*theirs)
        torch.testing.assert_close(program(*ours), expected, rtol=rtol, atol=atol)
        written = [each for each in zip(ours, theirs, strict=True) if torch.is_tensor(each[0])]
        torch.testing.assert_close([each for each, _ in written], [each for _, each in written], rtol=rtol, atol=atol)
    return program


def line_of(function, text):
    """`file:line` of the function's first line with this text."""
    lines, first = inspect.getsourcelines(function)
    at = next(at for at, line in enumerate(lines) if text in line)
    return f"{inspect.getsourcefile(function)}:{first + at}"
