"""Which hooks keep a module from being traced. Dynamo does not notice one that is added later, so we look."""

import contextlib
from collections.abc import Callable, Iterator

from torch.nn import Module

from ... import _compat

Hooks = dict[int, Callable[..., object]]
HOOKED = "a module inside it has a hook"
_WRAPPERS = ("_hf_hook", "_diffusers_hook")  # of accelerate and diffusers, which move or cast weights in each call


def is_wrapped(module: Module) -> bool:
    return not vars(module).keys().isdisjoint(_WRAPPERS)


def any_inside(module: Module) -> bool:
    """Whether a call of any module inside this one runs more than its forward."""
    children = [each for each in _compat.children_of(module).values() if each is not None]
    return any(_compat.has_hooks(each) or is_wrapped(each) or any_inside(each) for each in children)


def _only_asks_for_gradients(hook: object) -> bool:
    """Whether it is the one that transformers or PEFT leaves on the embeddings, for checkpointing."""
    package, name = str(getattr(hook, "__module__", "")).partition(".")[0], getattr(hook, "__name__", "")
    return package in ("transformers", "peft") and name.startswith("make_inputs_require_grad")


def _is_idle(hook: object) -> bool:
    """Whether it does nothing in a call that needs no gradients, hidden states or attention weights."""
    return _only_asks_for_gradients(hook) or getattr(hook, "__module__", "") == "transformers.utils.output_capturing"


class ForwardHooks:
    """A quick way to ask, in each decoding step, whether a hook inside the model would have something to do."""

    def __init__(self, model: Module) -> None:
        inside = [each for each in model.modules() if each is not model]
        self.are_wrapped = any(map(is_wrapped, inside))
        self._hooks: list[Hooks] = _compat.forward_hooks(inside)

    def any_busy(self) -> bool:
        return not all(_is_idle(hook) for hooks in filter(None, self._hooks) for hook in hooks.values())

    @contextlib.contextmanager
    def hidden_from_dynamo(self) -> Iterator[None]:
        """Takes away, meanwhile, the idle hooks that Dynamo cannot trace."""
        found = [(hooks, key) for hooks in self._hooks for key in hooks if _only_asks_for_gradients(hooks[key])]
        taken = [(hooks, key, hooks.pop(key)) for hooks, key in found]
        try:
            yield
        finally:
            for hooks, key, hook in taken:
                hooks[key] = hook
