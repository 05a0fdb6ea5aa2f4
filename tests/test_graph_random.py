"""Random programs must behave as they do under `backend="eager"`, in all that a caller can see."""

import random

import pytest
import random_programs
import torch
from compiled import fresh_dynamo  # noqa: F401
from random_programs import SHAPES, N

import xpunorm
from xpunorm._integrations.graph import backends, nodes

BATCH = 60  # programs in one test
# The second call makes Dynamo's numbers symbolic, and the later ones reuse its graph.
CALLS = [("tame", 2, 0.5), ("tame", 1, 0.25), ("large", 3, 0.0), ("not finite", 1, 0.75)]
# Autograd raises these where it has kept a tensor. A fused call keeps fewer, so it may run where the model cannot.
KEPT_TOO_MUCH = ("modified by an inplace operation", "a second time", "has been modified inplace")


def pytest_generate_tests(metafunc):
    count = metafunc.config.getoption("--programs")
    metafunc.parametrize("seeds", [range(at, min(at + BATCH, count)) for at in range(0, count, BATCH)], ids=str)


def leaves_for(seed, numbers):
    """Half of the programs train, some of those with frozen inputs. Only float64 can compare the large results."""
    choose, dtype = random.Random(seed), torch.float64 if seed % 4 < 2 else torch.float32
    leaves = [torch.randn(shape, dtype=dtype) / 2 for shape in SHAPES.values()]
    if numbers == "large" and dtype == torch.float64:
        leaves[0][1] *= 1e5
    elif numbers == "not finite":
        leaves[0][1, 2, 3], leaves[0][4, 5, 6], leaves[1][7, 0, 1] = torch.inf, torch.nan, -torch.inf
    return [each.requires_grad_(bool(seed % 2) and choose.random() < 0.8) for each in leaves]


def gradients(seed, results, leaves, inputs):
    """Of the inputs and of the returned tensors: from one backward, or from one for each result."""
    results = [each for each in results if each.requires_grad]
    wanted = [each for each in (*leaves, *results) if each.requires_grad]
    weights = [torch.randn_like(each.contiguous()) for each in results]
    if seed % 3 == 1:  # as a second call would, before the backward of the first
        with torch.no_grad():
            random.Random(seed).choice(inputs).mul_(2)
    groups = [slice(at, at + 1) for at in range(len(results))] if seed % 3 == 2 else [slice(None)] * bool(results)
    options = {"allow_unused": True, "materialize_grads": True}
    return [torch.autograd.grad(results[group], wanted, weights[group], **options) for group in groups]


def behaviour(function, seed, numbers, n, f):
    """What a call and its backward show, by name. An error ends it."""
    torch.manual_seed(seed)
    seen, leaves = {}, leaves_for(seed, numbers)
    inputs = [*(each.clone() for each in leaves), torch.randn(N, N, N, dtype=leaves[0].dtype)]
    try:
        results = function(*inputs, n, f)
        memory = [each.untyped_storage().data_ptr() for each in (*results, *inputs)]
        seen["layouts"] = [(each.stride(), each.requires_grad) for each in results], list(map(memory.index, memory))
        seen["bases"] = [not each._is_view() for each in results]
        seen["values"] = [each.detach().clone() for each in (*results, *inputs, torch.rand(1))]
        seen["gradients"] = [each for group in gradients(seed, results, leaves, inputs) for each in group]
    except RuntimeError as error:
        seen["error"] = str(error)
    return seen


def are_close(ours, theirs, are_gradients):
    """A gradient that is not finite may be so in more or fewer places, since its sums are taken in another order."""
    finite = theirs.isfinite() & ours.isfinite()
    if not are_gradients and not torch.equal(ours.isfinite(), theirs.isfinite()):
        return False
    error, size = (each.where(finite, 0).abs().max() for each in (ours - theirs, theirs))
    return error <= (1e-6 * size + 1e-7 if theirs.dtype == torch.float64 else 2e-3 * size + 1e-4)


def difference(ours, theirs, numbers):
    if ("error" in ours) != ("error" in theirs) and not any(each in theirs.get("error", "") for each in KEPT_TOO_MUCH):
        return f"errors: {ours.get('error')} and {theirs.get('error')}"
    if "layouts" not in ours or "layouts" not in theirs:
        return None
    if ours["layouts"] != theirs["layouts"] or any(a < b for a, b in zip(ours["bases"], theirs["bases"], strict=True)):
        return "layouts"
    for name in {"values", "gradients"} & ours.keys() & theirs.keys():
        loosely = name == "gradients" and numbers == "not finite"
        if not all(are_close(a, b, loosely) for a, b in zip(ours[name], theirs[name], strict=True)):
            return name
    return None


def first_difference(fast, reference, seed):
    for call in CALLS:
        if found := difference(behaviour(fast, seed, *call), behaviour(reference, seed, *call), call[0]):
            return f"{found}, in the call {call}"
    return None


def test_random_programs_behave_as_they_did(seeds):
    fused, failures = set(), []

    def noting(module, inputs):
        run = backends.xpunorm(module, inputs)
        fused.update(node.target.__name__ for node in module.graph.nodes if nodes.is_ours(node))
        return run

    for seed in seeds:
        torch._dynamo.reset()
        text = random_programs.source(random.Random(seed))
        function, fast = random_programs.defined(text), torch.compile(random_programs.defined(text), backend=noting)
        with xpunorm.use_backend("torch"):
            # Tracing again takes as long as all the rest, so Dynamo is asked only where plain Python disagrees.
            if first_difference(fast, function, seed):
                found = first_difference(fast, torch.compile(function, backend="eager"), seed)
                failures += [f"seed {seed}: {found}\n{text}"] if found else []
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
    assert len(seeds) < BATCH or fused >= {"rms_norm", "add_layer_norm", "qk_norm_rope", "scaled_add", "glu"}
