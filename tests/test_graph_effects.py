"""What the rewriter believes that torch's ops do, against what they do on torch's own OpInfo samples."""

import contextlib
import itertools
import warnings

import pytest
import torch
from compiled import tensors_in
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from xpunorm._integrations.graph import effects, nodes, values

PARTS = 4


def node_for(function, args, kwargs, result):
    """The node that Dynamo would make of the call, and the placeholder of each tensor."""
    graph, placeholders = Graph(), {}

    def placeholder(tensor):
        if id(tensor) not in placeholders:
            placeholders[id(tensor)] = graph.placeholder("tensor")
            placeholders[id(tensor)].meta[values.VALUE] = tensor
        return placeholders[id(tensor)]

    args, kwargs = tree_map_only(torch.Tensor, placeholder, (args, kwargs))
    is_method = getattr(torch.Tensor, function.__name__, None) is function
    node = (
        graph.call_method(function.__name__, args, kwargs) if is_method else graph.call_function(function, args, kwargs)
    )
    node.meta[values.VALUE] = result
    return node


def description(tensor):
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, tensor.untyped_storage()._cdata


def same_values(a, b):
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def shared_memory(result, given):
    """Which of the given tensors the result has any memory of."""
    own = {
        each.untyped_storage()._cdata for each in tensors_in(result) if each.layout == torch.strided and each.numel()
    }
    return {at for at, each in enumerate(given) if each.untyped_storage()._cdata in own}


def forecast(function, args, kwargs, given):
    """What the fakes say of that, once the rewriter has put them right. None where there is no fake result."""
    with contextlib.suppress(Exception), FakeTensorMode() as mode, enable_python_dispatcher():
        fake_args, fake_kwargs, fakes = tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs, given))
        node = node_for(function, fake_args, fake_kwargs, function(*fake_args, **fake_kwargs))
        effects.correct_fakes(node.graph)
        return {at for at, each in enumerate(fakes) if values.memory_of(each) in values.memory(node)}
    return None


class Checking(TorchFunctionMode):
    """Holds each call of torch's to the belief about it."""

    def __init__(self):
        super().__init__()
        self.understood, self.wrong = set(), set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, given = kwargs or {}, tensors_in((args, kwargs or {}))
        if not all(each.layout == torch.strided and not each.is_meta for each in given):
            return function(*args, **kwargs)
        before, described, state = [each.clone() for each in given], [*map(description, given)], torch.get_rng_state()
        result = function(*args, **kwargs)
        if effects.is_barrier(node := node_for(function, args, kwargs, result)):
            return result
        may_change = {each.meta[values.VALUE].untyped_storage()._cdata for each in effects.written_by(node)}
        unwritten = [at for at, each in enumerate(given) if each.untyped_storage()._cdata not in may_change]
        faults = {
            "writes": not all(same_values(given[at], before[at]) for at in unwritten),
            "changes a tensor's shape or memory": described != [*map(description, given)],
            "draws random numbers": (nodes.kind(node) or effects.is_repeatable(node))
            and not torch.equal(state, torch.get_rng_state()),
        }
        if (shared := shared_memory(result, given)) and (said := forecast(function, args, kwargs, given)) is not None:
            faults["returns its operand's memory"] = not shared <= said
        self.understood.add(function.__name__)
        self.wrong.update(f"{function.__name__} {fault}" for fault, is_found in faults.items() if is_found)
        return result


@pytest.mark.parametrize("part", range(PARTS))
def test_an_op_that_is_understood_does_only_what_is_believed(part, pytestconfig):
    from torch.testing._internal.common_methods_invocations import op_db

    checking, most = Checking(), None if pytestconfig.getoption("--every-size") else 12
    for info in (each for each in op_db[part::PARTS] if "jiterator" not in each.name):  # which needs CUDA
        dtypes = [
            each for each in (torch.float32, torch.int64, torch.complex64) if each in info.supported_dtypes("cpu")
        ]
        variants = filter(None, (info.op, info.method_variant, info.inplace_variant))
        for variant, dtype in itertools.product(variants, dtypes[:1]):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                for sample in itertools.islice(info.sample_inputs("cpu", dtype), most):
                    # A sample need not suit the method or the in-place form.
                    with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError), checking:
                        variant(sample.input, *sample.args, **sample.kwargs)
    assert checking.wrong == set() and len(checking.understood) > 100


def test_a_wrong_belief_would_be_found(monkeypatch):
    monkeypatch.setattr(effects, "_tags", lambda name: set())
    monkeypatch.setattr(effects, "copies_for_certain", lambda node: True)
    with Checking() as checking:
        torch.nn.functional.batch_norm(torch.randn(4, 3), torch.zeros(3), torch.ones(3), training=True)
        torch.nn.functional.dropout(torch.ones(2, 3).t_(), 0.0)
    assert checking.wrong >= {
        "batch_norm writes",
        "t_ changes a tensor's shape or memory",
        "randn draws random numbers",
        "dropout returns its operand's memory",
    }
