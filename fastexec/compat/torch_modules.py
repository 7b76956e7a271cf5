"""Where nn.Module keeps its members and hooks, and the private methods that a jitted module overrides."""

import torch

from fastexec.compat.probe import TRACING

MEMBERS = ("_parameters", "_buffers", "_modules")
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
#: Set by `Module.compile`.
COMPILED_CALL = "_compiled_call_impl"
#: The method behind `to`, `half` and their kin, and the one by which a parent loads its child's state.
CONVERT, LOAD_AS_CHILD = "_apply", "_load_from_state_dict"

for _name in (*MEMBERS, *HOOKS, COMPILED_CALL, CONVERT, LOAD_AS_CHILD):
    TRACING(f"torch.nn:Module.{_name}", instance=torch.nn.Module())

#: What `Module.__call__` looks up on its way to `forward`, and what it finds unless someone has overridden it.
CALL_PATH = {COMPILED_CALL: None, "_call_impl": TRACING("torch.nn:Module._call_impl")}

#: The tables of the hooks that hold for every module, by name. torch changes them in place.
GLOBAL_HOOKS = {f"_global{name}": TRACING(f"torch.nn.modules.module:_global{name}") for name in HOOKS}
