"""One run of decoding steps: the tensors that a traced step reads, which stay the same ones from token to token."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..graph import dynamo_compat
from . import hooks, kv_buffers
from .kv_buffers import Cache, KvBuffers

_PER_TOKEN = ("input_ids", "position_ids", "cache_position", "token_type_ids", "mm_token_type_ids")
# The options that decide what a step returns, and the values with which that is its logits and its cache.
_RESULTS = {"return_dict": True, "use_cache": True}
_RESULTS |= dict.fromkeys(("output_attentions", "output_hidden_states", "output_router_logits"), False)
_LONG_WINDOW = 2048  # tokens. Few replies get that far, so those that do may wait for another trace
_NOT_A_STEP = "it is no decoding step, which has one new token for each row, a DynamicCache, and no gradients"


class Step(NamedTuple):
    """The arguments of a model's forward, when they are those of a decoding step."""

    keyword: str  # by which the model takes its cache
    cache: Cache
    tokens: dict[str, Tensor]  # each has one element for each row
    mask: Tensor | None
    options: dict[str, object]


def as_step(model: Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Step | str:
    """Sorts the arguments, or says why the call is not a step that we trace."""
    given = kwargs | {"input_ids": args[0]} if len(args) == 1 and "input_ids" not in kwargs else kwargs
    ids, keywords = given.get("input_ids"), [name for name in given if kv_buffers.is_dynamic_cache(given[name])]
    if len(args) > (given is not kwargs) or len(keywords) != 1 or torch.is_grad_enabled() or model.training:
        return _NOT_A_STEP
    cache: Cache = given[keywords[0]]
    if not isinstance(ids, Tensor) or ids.shape[1:] != (1,) or not ids.numel() or not cache.layers:
        return _NOT_A_STEP
    step = Step(keywords[0], cache, {}, None, {})
    for name, value in given.items():
        if type(value) is Tensor and name in _PER_TOKEN and value.shape[-1:] == (1,) and value.device == ids.device:
            step.tokens[name] = value
        elif type(value) is Tensor and name == "attention_mask" and value.ndim == 2 and len(value) == len(ids):
            step = step._replace(mask=value)
        elif isinstance(value, int):
            step.options[name] = value
        elif value is not None and value is not cache:
            return f"it is given {name}, which a traced step does not take"
    for name, usual in _RESULTS.items():
        if bool(step.options.get(name, getattr(model.config, name, usual))) != usual:
            return f"its {name} is {not usual}"
    return step


class Session:
    def __init__(self) -> None:
        self.buffers, self.traced = KvBuffers(), 0  # the latter counts the traces that it has needed
        self.inputs: dict[str, Tensor] = {}
        self.position: Tensor
        self.hooks: hooks.ForwardHooks
        self._cache: weakref.ref[Cache] | None = None
        self._is_mask_written = self._is_new = False

    @property
    def is_free(self) -> bool:
        return self._cache is None or self._cache() is None

    def begin(self, model: Module, cache: Cache) -> None:
        self._cache, self._is_new, self.traced, self.hooks = weakref.ref(cache), True, 0, hooks.ForwardHooks(model)

    def prepare(self, step: Step) -> str | None:
        """Copies the step's arguments in. If that cannot be done, says why, and leaves the cache's contents alone."""
        if self.hooks.are_wrapped or self.hooks.any_busy():
            return hooks.HOOKED
        is_held = not self._is_new and self.buffers.hold(step.cache)
        if not is_held and (reason := kv_buffers.obstacle(step.cache, *_rows_and_device(step))):
            return reason
        length = step.cache.get_seq_length()
        if step.mask is not None and step.mask.shape[1] != length + 1:
            return "its mask is not as long as its tokens"
        if not is_held:
            self.buffers.load(step.cache, is_same_cache=not self._is_new)
        if not self._fits(step):
            self._make_inputs(step)
        self._is_new = False
        self._fill(step, length)
        return None

    def _fits(self, step: Step) -> bool:
        own = self.inputs
        if len(own) != len(step.tokens) + 1 or own["attention_mask"].shape[1] != self.buffers.end:
            return False
        return all(name in own and _layout(own[name]) == _layout(each) for name, each in step.tokens.items())

    def _make_inputs(self, step: Step) -> None:
        rows, device = _rows_and_device(step)
        self.inputs = {name: each.new_empty(each.shape) for name, each in step.tokens.items()}
        self.inputs["attention_mask"] = torch.ones(rows, self.buffers.end, dtype=torch.long, device=device)
        self.position = torch.zeros(1, dtype=torch.long, device=device)
        self.buffers.renewals += 1

    def _fill(self, step: Step, length: int) -> None:
        for name, each in step.tokens.items():
            self.inputs[name].copy_(each)
        self.position.fill_(length)
        if step.mask is not None:  # the model's causal mask hides the rest
            self.inputs["attention_mask"].narrow(1, 0, length + 1).copy_(step.mask)
        elif self._is_mask_written:
            self.inputs["attention_mask"].fill_(1)
        self._is_mask_written = step.mask is not None

    def mark_dynamic(self) -> None:
        """Has the next trace serve every length, and with more than one row, every batch."""
        for at, each in enumerate(self.buffers.tensors):
            window = self.buffers.windows[at // 2]
            # A sliding window's buffer is as long as the others, until it stops growing.
            will_differ = window is not None and each.size(2) == self.buffers.end and window < _LONG_WINDOW
            dynamo_compat.mark_sizes(each, *([[0], [2]] if will_differ else [[0, 2]]))
        for name, each in self.inputs.items():
            dynamo_compat.mark_sizes(each, [0, 1] if name == "attention_mask" else range(each.ndim)[-2:-1])


def _rows_and_device(step: Step) -> tuple[int, torch.device]:
    return len(step.tokens["input_ids"]), step.tokens["input_ids"].device


def _layout(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device
