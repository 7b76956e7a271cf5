"""Model-written scenarios. Each `case_NAME(jit)` changes something between calls, and returns what it observed."""

from tests.scenarios import aliasing, arguments, autograd, custom_ops, lifetimes, modules, state, surroundings

CASES = {
    name.removeprefix("case_"): case
    for module in (aliasing, arguments, autograd, custom_ops, lifetimes, modules, state, surroundings)
    for name, case in vars(module).items()
    if name.startswith("case_")
}
