"""Tiles for the norms that most models call, on NVIDIA. They were chosen from times on an H100 and an H200.

A tile is padded to a power of two, and its padding takes threads but brings no bytes. So these have few warps.
"""

from ..._core.rows import NormTask
from ..._core.sizes import divide_up
from .form import Form
from .kernel_call import Limits

_LANES = 32


def covers(task: NormTask, limits: Limits) -> bool:
    """Whether it is a norm of 16-bit rows as wide as a model's, with no step beside a residual add."""
    is_16_bit = all(each.dtype.itemsize == 2 for name, each in task.layouts.items() if name in task.strides)
    fits = is_16_bit and 128 < task.width <= 8192 and len(task.summed_grads) <= 2
    return limits.kind == "cuda" and task.is_plain_norm and fits


def forward_tile(task: NormTask, padded: int) -> tuple[int, int, int]:
    """Returns the rows, the columns and the warps."""
    width, adds = task.width, "residual" in task.layouts
    if task.spec.center and not adds:  # each further warp has a share in two reductions
        # Programs with fewer than about 600 elements end sooner than the GPU can start them.
        rows = 2 if 512 < width < 640 else max(1, 1024 // padded)
        is_full = width == padded or 1536 <= width <= 2048
        return rows, padded, max(1, padded // (1024 if is_full else 2048))
    rows = 2 if padded == 1024 and not adds else max(1, 1024 // padded)
    return rows, padded, 1 if padded == 512 else max(2, padded // 1024)


def backward_pipeline(task: NormTask, padded: int) -> tuple[int, int, int, int]:
    """Returns the rows, the warps, the stages and the programs on a multiprocessor.

    An H200 does best with about 55 KiB in flight on each, and an H100 with 40. Further off, each takes a tenth longer.
    """
    width, center = task.width, task.spec.center
    if width <= 384 or (center and 512 < width <= 768):  # a second warp would have mostly padding
        return 1024 // padded, 1, 3, 10 if 512 < width < 768 else 8
    tile = max(padded, 2048)
    rows, resident = tile // padded, 8192 // tile
    warps = 2 if tile == 2048 else 4 if center and width <= 3072 else 8
    least_kib = 56 if resident == 1 else 48  # a lone program is longer between its requests
    return rows, warps, 3 if 2 * resident * rows * width * task.bytes_read >= least_kib * 1024 else 4, resident


def fitted(form: Form, task: NormTask, warps: int) -> Form:
    """Returns the form with the constants that spare its threads the work on padding."""
    together = _LANES * warps * task.vector  # the columns that a program's threads reach with one access each
    if task.stage == "backward":
        return form._replace(PADDING=max(0, form.BLOCK - divide_up(task.width, together) * together))
    # Where the last access would have work for few of the threads, accesses of half the size waste less.
    left = task.width % together
    is_wasteful = left == together // 2 or (warps == 1 and 0 < left < together // 2)
    return form._replace(ACCESS=task.vector // 2 if task.spec.center and is_wasteful else 0)
