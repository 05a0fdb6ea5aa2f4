"""Serves the decoding steps of one of transformers' language models by a trace, which is replayed where it can be.

This takes the place of the model's forward, and not of `generate`, so it serves every way of decoding.
"""

import copy
import functools
import importlib
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ... import _compat
from ..._runtime import selection
from ..foreign import is_instance
from ..graph import dynamo_compat, report
from ..patch import swap
from ..replay import graphs, replayer, trial
from . import kv_buffers, turns
from .kv_buffers import Cache
from .session import Session, Step, as_step
from .steady import Steady
from .traces import MISSED, Traces

ROLE = "decoder"
_MOST_TRACES_IN_A_SESSION = 4  # a model that needs more changes in every step
# Buffers with room for this many tokens in all are kept for the next reply, which then needs no new capture.
_LARGEST_SPARE = 1024
Model = Any  # one of transformers'


class _Generate(threading.local):
    steadies: weakref.WeakKeyDictionary[Session, Steady] | None = None  # None outside a call of `generate`


_generate = _Generate()


class _Form(NamedTuple):
    """What a step of the model returns."""

    kind: Callable[..., object]
    names: tuple[str, ...]  # of its tensors
    cache: str  # the name under which it returns its cache


def _decode(
    forward: Callable[..., object],
    model: Model,
    cache_class: Callable[..., Cache],
    keyword: str,
    past: tuple[Sequence[Tensor], Sequence[int | None], Tensor],  # the KV buffers, their windows, and the position
    inputs: dict[str, Tensor],
    options: dict[str, object],
    names: Sequence[str],
) -> list[Tensor]:
    cache = cache_class(*past, inputs["attention_mask"].shape[1])
    result = forward(model, **inputs, **options, **{keyword: cache})
    return [getattr(result, name) for name in names]


def _on_trial(cache: Cache) -> Cache:
    """Returns a copy of the cache that gives a step its past, and keeps nothing of it. So it needs no memory."""

    def update(layer: Cache, *args: object, **kwargs: object) -> object:
        past = layer.keys, layer.values
        result = layer.__class__.update(layer, *args, **kwargs)
        layer.keys, layer.values = past
        return result

    other = copy.copy(cache)
    other.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in other.layers:
        layer.update = functools.partial(update, weakref.proxy(layer))
    return other


def _agree(model: Model, ours: Tensor, own: Tensor) -> bool:
    """Whether two steps' logits differ by no more than rounding explains, through all the layers."""
    is_rounded = model.dtype.itemsize < 4 or _compat.autocast_dtype(own) or getattr(model, "is_quantized", False)
    tolerance = 0.1 if is_rounded or own.device.type != "cpu" else 1e-3  # a GPU may multiply float32 in fewer bits
    ours, own = (each.float().nan_to_num(0, 0, 0) for each in (ours, own))
    return ours.shape == own.shape and bool((ours - own).norm() <= tolerance * own.norm())


def _is_all_of_the_step(replay: replayer.Replayed, results: Sequence[Tensor], buffers: Sequence[Tensor]) -> bool:
    """Whether the graph gives just the step's results, needs nothing copied in, and writes only to the KV buffers."""
    gives_them = list(map(id, replay.results)) == list(map(id, results))
    return gives_them and not replay.capture.copied and set(map(id, replay.written)) <= set(map(id, buffers))


def _obstacle(model: Model) -> str | None:
    config = model.config.get_text_config(decoder=True)
    if not getattr(model, "_can_compile_fullgraph", False):
        return "transformers does not say that it works with a static cache"
    attention = _compat.attention_of(config)
    return None if attention in ("sdpa", "eager") else f"its attention is {attention}, and not sdpa or eager"


class DecoderState:
    runs_in_exports = False

    def __init__(self, model: Model, settings: swap.Settings) -> None:
        self.settings, self.traces = settings, Traces(_decode, settings.get("backend"))
        self.forward: Callable[..., object] = swap.original_class(model).forward
        self._sessions: weakref.WeakKeyDictionary[Cache, Session] = weakref.WeakKeyDictionary()
        self._spare: Session | None = None
        self._form: _Form | None = None
        self._lock = threading.Lock()

    def release(self) -> None:
        """Frees the buffers that no cache holds."""
        self._spare = None
        self._sessions.clear()

    def run(self, model: Model, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        if torch.compiler.is_dynamo_compiling() or _compat.is_each_op_watched():
            return NotImplemented
        with turns.running():
            result = NotImplemented if torch.compiler.is_compiling() else self._as_a_step(model, args, kwargs)
            return self.forward(model, *args, **kwargs) if result is NotImplemented else result

    def _as_a_step(self, model: Model, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """Returns the result of a traced step, or NotImplemented if the model's own forward is to run."""
        if isinstance(step := as_step(model, args, kwargs), str):
            # The model may have been moved to a GPU since it was optimised.
            trial.of_backend_in_use(model.device, selection.requested(self.settings.get("backend")))
            for cache in filter(kv_buffers.is_dynamic_cache, kwargs.values()):
                self._sessions.pop(cache, None)  # so that each buffer is freed as the call replaces it
            report.note(report.FusionReport({}, {}, replay=step))
            return NotImplemented
        if not step.cache.get_seq_length():
            return NotImplemented
        with torch.inference_mode(False), torch.no_grad():  # so that one trace serves both modes
            result = self._step(model, step)
        if isinstance(result, str):
            report.note_break(type(model).__name__, result)
            return NotImplemented
        return result

    def _session(self, model: Model, cache: Cache) -> Session:
        with self._lock:
            session = self._spare if self._spare and self._spare.is_free else Session()
            session.begin(model, cache)
            self._sessions[cache] = self._spare = session
        return session

    def _step(self, model: Model, step: Step) -> object:
        """Returns the step's result, or why the model's own forward is to run."""
        if (session := self._sessions.get(step.cache)) is None:
            if reason := _obstacle(model) or (self.traces.is_empty and self.traces.refusal):
                return reason
            session = self._session(model, step.cache)
        if reason := (self.traces.is_empty and self.traces.refusal) or session.prepare(step):
            return reason
        if session is self._spare and len(step.tokens["input_ids"]) * session.buffers.end > _LARGEST_SPARE:
            self._spare = None
        results = self._by_a_trace(model, step, session) if self._form else MISSED
        if results is MISSED and (results := self._trace(model, step, session)) is MISSED:
            return self.traces.refusal
        assert self._form is not None
        session.buffers.advance(step.cache)
        return self._form.kind(**dict(zip(self._form.names, results, strict=True)), **{self._form.cache: step.cache})

    def _by_a_trace(self, model: Model, step: Step, session: Session) -> Any:  # noqa: ANN401
        """Returns the step's tensors, or `MISSED` if it has no trace yet."""
        steadies, position = None if report.is_collecting() else _generate.steadies, session.position
        stream = graphs.stream_of(position.device) if steadies else None
        facts = [session.buffers.renewals, step.options, selection.requested(None), _compat.autocast_dtype(position)]
        if steadies and session in steadies and (results := steadies[session].step([*facts, stream])):
            return results
        with replayer.with_lasting_inputs() as replays:
            results = self.traces.run(*self._arguments(model, step, session), reorder=True)
        if steadies is not None:
            steadies.pop(session, None)
            if len(replays) == 1 and _is_all_of_the_step(replays[0], results, session.buffers.tensors):
                facts.append(graphs.stream_of(position.device))
                steadies[session] = Steady(model, replays[0].capture, session.buffers.tensors, facts)
        return results

    def _arguments(self, model: Model, step: Step, session: Session) -> tuple[object, ...]:
        assert self._form is not None
        past = (session.buffers.tensors, session.buffers.windows, session.position)
        return self.forward, model, _cache_class(), step.keyword, past, session.inputs, step.options, self._form.names

    def _own_step(self, model: Model, step: Step) -> Any:  # noqa: ANN401
        """Runs the model's own step on trial, and notes the form of its result."""
        given = (
            step.tokens | step.options | {"attention_mask": step.mask, step.keyword: (cache := _on_trial(step.cache))}
        )
        result: Any = self.forward(model, **given)
        fields = dict(result) if isinstance(result, dict) else {}
        names = tuple(name for name in fields if isinstance(fields[name], Tensor))
        rest = [name for name in fields if name not in names]
        if "logits" not in names or len(rest) != 1 or fields[rest[0]] is not cache:
            return None
        self._form = self._form or _Form(type(result), names, rest[0])
        return result if self._form == (type(result), names, rest[0]) else None

    def _trace(self, model: Model, step: Step, session: Session) -> Any:  # noqa: ANN401
        """Makes a new trace, and holds its first result against the model's own."""
        with turns.tracing():
            if self._form and (results := self.traces.run(*self._arguments(model, step, session))) is not MISSED:
                return results  # another thread has made it meanwhile
            if session.traced == _MOST_TRACES_IN_A_SESSION:
                self.traces.refuse("something that its forward reads changes in every step")
            if self.traces.refusal:
                return MISSED
            session.traced += 1
            if (own := self._own_step(model, step)) is None:
                self.traces.refuse("it does not return its logits and its cache as a ModelOutput")
                return MISSED
            session.mark_dynamic()
            with session.hooks.hidden_from_dynamo(), swap.tracing_own_forwards(), dynamo_compat.only_sizes_dynamic():
                replay = self.settings.get("replay") != "never"
                results = self.traces.add(*self._arguments(model, step, session), replay=replay, dynamic=True)
            assert self._form is not None
            if results is not MISSED and not _agree(model, results[self._form.names.index("logits")], own.logits):
                self.traces.refuse("with a static cache, it gave other logits than with its own")
                return MISSED
            return results


@functools.cache
def _cache_class() -> type:
    return importlib.import_module(f"{__package__}.step_cache").StepCache


def _generate_of(base: Any) -> dict[str, object]:  # noqa: ANN401
    @functools.wraps(base.generate)
    def generate(self: Model, *args: object, **kwargs: object) -> object:
        outer, _generate.steadies = _generate.steadies, weakref.WeakKeyDictionary()
        try:
            with graphs.generating():
                return base.generate(self, *args, **kwargs)
        finally:
            _generate.steadies = outer

    return {"generate": generate}


def take_over(model: Module, backend: str | None, replay: bool) -> None:
    """Swaps each of transformers' models that can generate: this one, or those inside it, as in a `PeftModel`."""
    for module in model.modules():
        is_theirs = is_instance(module, "transformers.modeling_utils", "PreTrainedModel")
        if is_theirs and hasattr(type(module), "generate") and not swap.obstacle(module):
            settings = {"backend": backend, "replay": "auto" if replay else "never"}
            swap.swap(module, ROLE, DecoderState(module, settings))


swap.ROLES[ROLE] = DecoderState
swap.MEMBERS[ROLE] = _generate_of
