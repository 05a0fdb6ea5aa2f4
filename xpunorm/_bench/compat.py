"""The private names of torch and of Liger that only the benchmarks rely on."""

import importlib
from collections.abc import Callable

import torch


def allow_repeated_compiled_backwards() -> None:
    importlib.import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]


def patch_with_liger(model: torch.nn.Module, with_its_loss: bool = True) -> None:
    """Applies all Liger's patches, as transformers' trainer does. Some change transformers for the whole process."""
    patches = importlib.import_module("liger_kernel.transformers.monkey_patch")
    if model.config.model_type not in patches.MODEL_TYPE_TO_APPLY_LIGER_FN:  # type: ignore[union-attr]
        raise ValueError("Liger has no patches for this model")
    patches._apply_liger_kernel_to_instance(
        model, fused_linear_cross_entropy=with_its_loss and hasattr(model, "lm_head")
    )


def int4_product(data: torch.Tensor, group: int, tables: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns torch's 4-bit kernel on CUDA, as a function of the input. `tables` is (groups, out, scale and offset)."""
    packed = torch._convert_weight_to_int4pack(data << 4 | data >> 4, 8)
    return lambda input: torch._weight_int4pack_mm(input, packed, group, tables)
