"""The tasks of `bench --model` that go through transformers' own loops: `generate`, and `Trainer`."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._integrations.optimize import optimize
from . import compat, hub
from .hub import Model

GENERATE, FINETUNE = "generate", "finetune"
COMPILE, NO_GRAPHS = "transformers' compile", "transformers' compile, no graphs"
OPTIMIZE, NO_REPLAY, LIGER = "optimize", "optimize, no replay", "liger"
Figures = dict[tuple[str, str], float]  # by name and unit

_PROMPT, _FIRST_TIMED, _NEW_TOKENS, _ROUNDS = 100, 8, 72, 3
_BATCH, _SEQUENCE, _WARM_STEPS, _TIMED_STEPS = 2, 1024, 2, 6


def _optimise(model: Model, way: str) -> None:
    if way in (OPTIMIZE, NO_REPLAY):
        optimize(model, replay=False if way == NO_REPLAY else None)


def _tokens(model: Model, rows: int, length: int) -> Tensor:
    vocabulary = model.config.get_text_config().vocab_size
    return torch.randint(vocabulary, (rows, length), generator=torch.Generator().manual_seed(0))


class Generation:
    """Greedy `generate`, made to take one fixed token each time, so that all sides' logits can be compared."""

    first = "first reply"

    def __init__(self, model: Model, way: str, tokens: int | None) -> None:
        self._model, self._way, self._prompt = model.eval(), way, _tokens(model, 1, tokens or _PROMPT).to(model.device)
        self._options: dict[str, object] = {"max_new_tokens": _NEW_TOKENS, "do_sample": False, "eos_token_id": None}
        if way in (COMPILE, NO_GRAPHS):
            config = hub.package("transformers").CompileConfig(**({"mode": "default"} if way == NO_GRAPHS else {}))
            self._options |= {"cache_implementation": "static", "compile_config": config}

    def _reply(self) -> tuple[float, Tensor]:
        """Returns the milliseconds of a token, and the logits of one decoding step."""
        times: list[float] = []
        kept: list[Tensor] = []

        def note(ids: Tensor, scores: Tensor) -> Tensor:
            times.append(time.perf_counter())
            if len(times) == 1:
                kept.append(torch.zeros_like(scores).index_fill_(1, self._prompt[0, :1], 1))
            elif len(times) == _FIRST_TIMED - 1:
                kept.append(scores)
            return kept[0]

        mask = torch.ones_like(self._prompt)
        self._model.generate(self._prompt, attention_mask=mask, logits_processor=[note], **self._options)
        return 1e3 * (times[-1] - times[_FIRST_TIMED - 1]) / (_NEW_TOKENS - _FIRST_TIMED), kept[1]

    def start(self) -> Tensor:
        _optimise(self._model, self._way)
        return self._reply()[1]

    def repeat(self) -> None:
        self._reply()

    def measure(self) -> Figures:
        return {("a token", "ms"): statistics.median(self._reply()[0] for _ in range(_ROUNDS))}


class FineTuning:
    """LoRA on every linear, under `Trainer`, with checkpointing. Liger keeps the model's own loss function."""

    first = f"first {_WARM_STEPS} steps"

    def __init__(self, model: Model, way: str, tokens: int | None) -> None:
        peft, self._way, self._device, self._dtype = hub.package("peft"), way, model.device, model.dtype
        rows = _tokens(model, _BATCH, tokens or _SEQUENCE)
        self._data = [{"input_ids": row, "labels": row} for row in rows]
        if way == LIGER:
            compat.patch_with_liger(model, with_its_loss=False)
        if getattr(model, "is_loaded_in_4bit", False):
            peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
        elif any(hasattr(each, "weight_packed") for each in model.modules()):
            # PEFT takes compressed-tensors' layers once they are ours, or once a first call has decompressed them.
            _optimise(model, way)
            model(rows[:1, :1].to(model.device))
        torch.manual_seed(0)
        config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        self._model = peft.get_peft_model(model, config)

    def _train(self, steps: int, after_each: Callable[[], object]) -> float:
        """Returns the mean loss."""
        transformers = hub.package("transformers")
        callback: Any = transformers.TrainerCallback()
        callback.on_step_end = lambda *_, **__: after_each()
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder, max_steps=steps, per_device_train_batch_size=_BATCH, gradient_checkpointing=True,
                bf16=self._dtype == torch.bfloat16, fp16=self._dtype == torch.float16 and self._device.type != "cpu",
                use_cpu=self._device.type == "cpu", save_strategy="no", logging_strategy="no", report_to="none",
                disable_tqdm=True,
            )  # fmt: skip
            trainer = transformers.Trainer(self._model, arguments, train_dataset=self._data, callbacks=[callback])
            trainer.remove_callback(transformers.PrinterCallback)
            loss = trainer.train().training_loss
        trainer.accelerator.unwrap_model(self._model, keep_fp32_wrapper=False)
        return float(loss)

    def start(self) -> Tensor:
        _optimise(self._model, self._way)
        return torch.tensor([self._train(_WARM_STEPS, lambda: None)])

    def repeat(self) -> None:
        self._train(1, lambda: None)

    def measure(self) -> Figures:
        gpu, ends = getattr(torch, self._device.type), list[float]()
        if is_gpu := self._device.type != "cpu":
            gpu.reset_peak_memory_stats(self._device)

        def note() -> None:
            gpu.synchronize(self._device)
            ends.append(time.perf_counter())

        self._train(_TIMED_STEPS + 1, note)
        step = 1e3 * statistics.median(after - before for before, after in itertools.pairwise(ends))
        memory = {("peak memory", "MiB"): gpu.max_memory_allocated(self._device) / 2**20} if is_gpu else {}
        return {("a step", "ms"): step, **memory}


USES: dict[str, type[Generation] | type[FineTuning]] = {GENERATE: Generation, FINETUNE: FineTuning}
