"""Cases in which a size that is computed from a varying one, such as that of `x[3:]`, comes down to 1 and to 0.

Each takes a sample of torch's OpInfo database and one of its sizes. Every dimension of that size is cut from a longer
one inside the function, so that the operator gets an expression of a symbol.
"""

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.sweeps.databases import UNINITIALISED, _chosen, _first
from tests.sweeps.observations import Case, is_dense

#: How to cut a dimension, and the length that it must have for `size` items to be left.
CUTS = {
    "[3:]": (lambda x, dim: x[(slice(None),) * dim + (slice(3, None),)], lambda size: size + 3),
    "[2::3]": (lambda x, dim: x[(slice(None),) * dim + (slice(2, None, 3),)], lambda size: 3 * size + 2),
    "[:n // 4]": (lambda x, dim: x.narrow(dim, 0, x.shape[dim] // 4), lambda size: 4 * size + 3),
}
#: The sizes after the cut, call by call. The fourth call is traced with symbols, at a large size or at a small one.
ORDERS = ((2, 3, 4, 5, 1, 0, 6), (2, 3, 4, 1, 5, 0), (2, 3, 4, 0, 5, 1))
#: Eager is no oracle for these on an empty tensor, so they are not cut to 0.
NEVER_EMPTY = {
    "nn.functional.pdist",  # its backward pass crashes the process
    "nn.functional.multilabel_margin_loss",  # it returns what lies in memory
    "nn.functional.pixel_unshuffle",  # its backward pass refuses the shape that its forward pass gave
}
#: The softmax of its samples is saturated, so that some gradients are nothing but the rounding of far larger terms.
FORWARD_ONLY = {"nn.functional.multi_head_attention_forward"}


def _lengthened(tensor, dims, length):
    for dim in dims:
        tensor = tensor.index_select(dim, torch.arange(length) % tensor.shape[dim])
    return tensor


def _case(op, sample, trains, chooser):
    given = (sample.input, *sample.args), sample.kwargs
    tensors = list({id(each): each for each in tree_leaves(given) if isinstance(each, torch.Tensor)}.values())
    sizes = sorted({size for each in tensors for size in each.shape if size > 1})
    if not sizes or not all(map(is_dense, tensors)) or any(each.ndim > 6 for each in tensors):
        return None
    size, cut_name, is_copied = chooser.choice(sizes), chooser.choice(list(CUTS)), chooser.random() < 0.5
    cut, length_for = CUTS[cut_name]
    dims = [[dim for dim, each in enumerate(tensor.shape) if each == size] for tensor in tensors]
    if max(map(len, dims)) > 3:
        return None
    wants_gradient = [trains and each.requires_grad for each in tensors]
    places = [id(each) for each in tensors]

    def function(weight, *longer):
        operands = []
        for tensor, its_dims, is_wanted in zip(longer, dims, wants_gradient, strict=True):
            for dim in its_dims:
                tensor = cut(tensor, dim)
            operands.append(tensor * weight if is_wanted else tensor.clone() if is_copied else tensor)
        result = call(*operands)
        results = [each for each in (result if isinstance(result, (tuple, list)) else [result]) if is_dense(each)]
        roots = [each for each in results if each.requires_grad]
        if not roots:
            return results
        leaves = [each for each in operands if each.requires_grad]
        loss = sum((each * each).sum() for each in roots)
        return [each.detach() for each in results], torch.autograd.grad(loss, leaves, allow_unused=True)

    # Written out, since tracing a pytree would take longer than all the rest.
    names = {"operator": op.op}

    def source_of(value):
        if isinstance(value, torch.Tensor):
            return f"operands[{places.index(id(value))}]"
        if type(value) in (list, tuple):
            return f"{type(value).__name__}([{', '.join(map(source_of, value))}])"
        names[name := f"constant{len(names)}"] = value
        return name

    listed = [*map(source_of, given[0]), *(f"{key}={source_of(each)}" for key, each in given[1].items())]
    call = eval(f"lambda *operands: operator({', '.join(listed)})", names)
    weight, plain = torch.ones((), requires_grad=trains), tree_map_only(torch.Tensor, torch.Tensor.detach, tensors)
    calls = [
        (weight, *(_lengthened(*pair, length_for(left)) for pair in zip(plain, dims, strict=True)))
        for left in chooser.choice(ORDERS)
        if left or op.name not in NEVER_EMPTY
    ]
    name = f"{op.full_name} {'step' if trains else 'forward'}, {cut_name} for the size {size}"
    return Case(name, function, calls[0], later_args=tuple(calls[1:]), differentiates=trains)


def cases(seed, share=1.0, names=()):
    """A forward pass and a whole step, for a `share` of the operators."""
    for op, chooser in _chosen(op_db, lambda op: op.full_name, seed, share, names):
        # These give what lies in memory, or other bits each time.
        if op.name in (*UNINITIALISED, "linalg.lstsq") or "as_strided" in op.name:
            continue
        if torch.float32 not in op.supported_dtypes("cpu"):
            continue
        can_train = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
        for trains in (False, True) if can_train and op.name not in FORWARD_ONLY else (False,):
            samples = _first(lambda: op.sample_inputs_func(op, "cpu", torch.float32, trains))  # noqa: B023
            chooser.shuffle(samples)
            if case := next(filter(None, (_case(op, each, trains, chooser) for each in samples)), None):
                yield case
