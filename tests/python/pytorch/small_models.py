"""Compares a model under rt.parallelize with its own output in one process."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import oracle
import ringattn.torch as rt


def _outputs(model, inputs):
    results = tree_leaves(model(**copy.deepcopy(inputs)))
    return [x for x in results if isinstance(x, torch.Tensor)]


def moved(inputs, device, dtype):
    def move(x):
        return x.to(device, dtype if x.is_floating_point() else x.dtype)

    return tree_map_only(torch.Tensor, move, inputs)


def assert_same_output(group, device, model, cases):
    """In fp32 within 1e-4. In bf16 within twice the error that the model has there by itself."""
    dtype = oracle.dtype_on(device)
    exact = model.eval().to(device)
    own = copy.deepcopy(exact).to(dtype)
    ours = rt.parallelize(copy.deepcopy(own), group)
    for inputs in cases:
        rounded = moved(inputs, device, dtype)
        wanted = _outputs(exact, moved(rounded, device, torch.float32))
        results = _outputs(ours, rounded)
        assert len(results) == len(wanted) > 0
        for got, want, peer in zip(results, wanted, _outputs(own, rounded), strict=True):
            if dtype == torch.float32:
                torch.testing.assert_close(got, want, rtol=0, atol=1e-4)
            else:
                assert oracle.error(got, want) <= max(2 * oracle.error(peer, want), 2**-7)
