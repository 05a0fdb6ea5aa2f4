"""Runs a region and its replacement side by side, and compares their outputs and gradients."""

import math

import torch
from torch import Tensor

from .sample import Leaf, Sample

_SCALES = (1.0, 1e-6)  # at the second, eps outweighs the variance
_TOLERANCE = 1e-9  # relative to a tensor's largest element
_MOST_ELEMENTS = 2**23
_known: dict[str, str | None] = {}


def _random(leaf: Leaf, scale: float, generator: torch.Generator) -> Tensor | float:
    if leaf.shape is None:
        return leaf.number
    dtype = torch.complex128 if leaf.is_complex else torch.float64
    return (scale * (torch.randn(leaf.shape, dtype=dtype, generator=generator, device="cpu") + 0.5)).requires_grad_()


def _agree(old: Tensor | None, new: Tensor | None) -> bool:
    if old is None or new is None:
        return old is new
    return old.shape == new.shape and bool((old - new).abs().max() <= _TOLERANCE * old.abs().max())


def _difference(sample: Sample) -> str | None:
    if any(math.prod(leaf.shape or ()) > _MOST_ELEMENTS for leaf in sample.leaves):
        return "it cannot be cut down to a small probe"
    generator, half = torch.Generator().manual_seed(0), len(sample.outputs) // 2
    for scale in _SCALES:
        inputs = [_random(leaf, scale, generator) for leaf in sample.leaves]
        tensors = [each for each in inputs if isinstance(each, Tensor)]
        try:
            outputs = sample.run(inputs)
            if not all(map(_agree, outputs[:half], outputs[half:])):
                return "its values differ from those of our op on a probe"
            weights = [torch.randn(each.shape, dtype=each.dtype, generator=generator) for each in outputs[:half]]
            old, new = (
                torch.autograd.grad(side, tensors, weights, retain_graph=True, allow_unused=True)
                for side in (outputs[:half], outputs[half:])
            )
        except Exception as error:  # whatever the model's own nodes raise
            return f"it could not be run on a probe: {error}"
        if not all(map(_agree, old, new)):
            return "its gradients differ from those of our op on a probe"
    return None


def difference(sample: Sample) -> str | None:
    """Says why the second half of the sample's outputs cannot stand for the first, or returns None if it can."""
    return _known[sample.key] if sample.key in _known else _known.setdefault(sample.key, _difference(sample))
