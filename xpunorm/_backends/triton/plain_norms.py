"""Tiles for the norms that most models call, on NVIDIA. Each was nearly the best at its width on an H200.

A tile is padded to a power of two, and its padding takes threads but brings no bytes. So these have few warps.
"""

from ..._core.rows import NormTask
from ..._core.sizes import divide_up
from .form import Form
from .kernel_call import Limits

_LANES = 32
_MOST_PIECES = 5  # that are unrolled. Triton's time to compile grows with the square of this
_WIDEST_IN_PIECES = 640


def covers(task: NormTask, limits: Limits) -> bool:
    """Whether it is a norm of 16-bit rows as wide as a model's, with no step beside a residual add."""
    is_16_bit = all(each.dtype.itemsize == 2 for name, each in task.layouts.items() if name in task.strides)
    fits = is_16_bit and 128 < task.width <= 8192 and len(task.summed_grads) <= 2
    return limits.kind == "cuda" and task.is_plain_norm and fits


def forward_tile(task: NormTask, padded: int) -> tuple[int, int, int]:
    """Returns the rows, the columns and the warps."""
    width, adds = task.width, "residual" in task.layouts
    if task.spec.center and width <= _WIDEST_IN_PIECES and not adds:
        # Narrow pieces put several rows in a warp, which then share the shuffles of LayerNorm's reductions.
        rows, columns = 4 if width <= 512 else 2, 64 if width <= 64 * _MOST_PIECES else 128
        return rows, columns, rows * columns // 256
    if task.spec.center and not adds:  # each further warp has a share in two reductions
        is_full = width == padded or 1536 <= width <= 2048
        return 1, padded, max(1, padded // (1024 if is_full else 2048))
    rows = 2 if padded == 1024 and not adds else max(1, 1024 // padded)
    return rows, padded, 1 if padded == 512 else max(2, padded // 1024)


def backward_pipeline(task: NormTask, padded: int) -> tuple[int, int, int, int]:
    """Returns the rows, the warps, the stages and the programs on a multiprocessor.

    It is best with about 55 KiB in flight on each. With 40 or with 80, it takes a tenth longer.
    """
    width, center = task.width, task.spec.center
    if width <= 384 or (center and 512 < width <= 768):  # a second warp would have mostly padding
        tile, warps = 1024, 1
    elif padded <= 2048:
        tile, warps = 2048, 2
    else:
        tile, warps = padded, 4 if center and width < 3072 else 8
    rows, resident = tile // padded, 8192 // tile
    if tile == 1024 and 576 < width < 768:  # eight would have too little in flight, or with a further stage too much
        resident = 10
    if center and 4096 < width < 6144:  # the one program is busy for longest between its requests
        return rows, warps, 5, resident
    least_kib = 56 if resident <= 1 + center else 48
    return rows, warps, 3 if 2 * resident * rows * width * task.bytes_read >= least_kib * 1024 else 4, resident


def fitted(form: Form, task: NormTask, warps: int) -> Form:
    """Returns the form with the constants that spare its threads the work on padding."""
    together = _LANES * warps * task.vector  # the columns that a program's threads reach with one access each
    if task.stage == "backward":
        return form._replace(PADDING=max(0, form.BLOCK - divide_up(task.width, together) * together))
    pieces = divide_up(task.width, form.BLOCK)
    if pieces > 1:
        return form._replace(UNROLL=pieces if pieces <= _MOST_PIECES and task.width <= _WIDEST_IN_PIECES else 1)
    # Where the last access would have work for half of the threads, accesses of half the size have it for all.
    halves = task.spec.center and form.ROWS == 1 and task.width % together == together // 2
    return form._replace(ACCESS=task.vector // 2 * halves)
