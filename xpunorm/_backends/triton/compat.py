"""Every private or version-dependent name of Triton that xpunorm relies on. Triton is imported only when asked.

Checked on Triton 3.6 and 3.7, and on Triton-XPU 3.3. With 3.4 and 3.8, the kernels have only been compiled.
"""

import importlib
from collections.abc import Callable
from typing import Any


def target_and_shared_memory(index: int) -> tuple[Any, int]:
    """Returns the `GPUTarget` of the current device, and the bytes of shared memory that device `index` has."""
    driver = importlib.import_module("triton").runtime.driver.active
    return driver.get_current_target(), driver.utils.get_device_properties(index)["max_shared_mem"]


def pads_rows() -> bool:
    """Whether its `dot` takes fewer than 16 rows on NVIDIA GPUs. Version 3.4 does not."""
    return tuple(map(int, importlib.import_module("triton").__version__.split(".")[:2])) >= (3, 6)


def is_triton_xpu() -> bool:
    return "intel" in importlib.import_module("triton.backends").backends


def lanes_option() -> str | None:
    """Returns the compile option for the lanes of a warp on an Intel GPU, which Triton-XPU 3.6 renamed."""
    if importlib.import_module("triton").runtime.driver.active.get_current_target().backend != "xpu":
        return None
    options = importlib.import_module("triton.backends.intel.compiler").XPUOptions
    return "warp_size" if hasattr(options, "warp_size") else "threads_per_warp"


def specialised_parameters(kernel: Any) -> set[str]:  # noqa: ANN401
    """Returns the parameters for which Triton compiles anew if an integer is 1, or a multiple of 16."""
    return {parameter.name for parameter in kernel.params if not parameter.do_not_specialize}


def launcher(compiled: Any) -> tuple[Callable[..., None], dict[str, object]]:  # noqa: ANN401
    """Loads a compiled kernel. Its launcher takes the grid, the stream, this dict's values, then the arguments.

    That is how Inductor calls it: with no launch metadata and no hooks.
    """
    launcher = compiled.run  # which loads it, and so sets `function`
    unused = dict.fromkeys(("launch_metadata", "enter_hook", "exit_hook"))
    return launcher, {"function": compiled.function, "metadata": compiled.packed_metadata, **unused}


def cuda_launch(compiled: Any) -> tuple[list[object], str, int, int] | None:  # noqa: ANN401
    """Returns an NVIDIA kernel's argument types, its PTX, its threads and its bytes of shared memory.

    A type is a string, or a tuple of types. Returns None for a kernel that needs more than a plain launch.
    """
    facts = compiled.metadata
    more = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl", "tensordesc_meta")
    if facts.target.backend != "cuda" or facts.num_ctas != 1 or any(getattr(facts, name, None) for name in more):
        return None
    return list(compiled.src.signature.values()), compiled.asm["ptx"], 32 * facts.num_warps, facts.shared


def descriptor_type() -> Callable[..., object]:
    """Returns Triton's class of tensor descriptors. Triton-XPU 3.3 has none."""
    return importlib.import_module("triton.tools.tensor_descriptor").TensorDescriptor
