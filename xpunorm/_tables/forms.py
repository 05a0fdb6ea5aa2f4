"""The form of a call: what sets it apart from other calls that have the same key in a tuning table.

A kernel that reads one more tensor, or sums one more gradient, needs more registers. So the winner for one form may
spill in another, and an entry serves only the form that it was measured on.
"""

from .._core.dtypes import dtype_name
from .._core.matrices import GemmTask
from .._core.rows import NormTask
from .._schema.operands import OF_K, STAGES, SUMMED_GRADIENTS, Extent
from .._schema.ops import NORM_OPS

Form = frozenset[str]  # words such as "weight", "grad_weight:float32" and "group_size:128"

_OPTIONS = ("from_output", "interleaved")  # the fields of a norm's spec that change its kernel's loads
WORDS = frozenset((*STAGES["forward"], *STAGES["backward"], *_OPTIONS, "zero_point", "group_size"))


def _of_norm(task: NormTask) -> Form:
    words = {name for name in _OPTIONS if getattr(task.spec, name)}
    for name, layout in task.layouts.items():
        operand = STAGES[task.stage][name]
        # These are a few numbers for each row. With the statistics left out, training and inference share a form.
        if operand.extent in (Extent.GROUP, Extent.BLOCK) or name == "amax":
            continue
        if layout.dtype != task.dtype:
            words.add(f"{name}:{dtype_name(layout.dtype)}")
        elif not (operand.required or name.removesuffix(OF_K) in ("source", "out", "grad_out", "grad_input")):
            words.add(name)
    return frozenset(words)


def form_of(task: NormTask | GemmTask) -> Form:
    """Returns the task's form, which like the rest of a norm's key does not depend on the row count."""
    if isinstance(task, NormTask):
        return _of_norm(task)
    # Only the weight's format counts, since that is all that is known where tracing asks whether a call fuses.
    group, has_zero_point = task.format.group, task.format.zero_point is not None
    return frozenset(["zero_point"] * has_zero_point + [f"group_size:{group}"] * bool(group))


def is_usual(op: str, steps: frozenset[str], form: Form) -> bool:
    """Whether an entry that names no form may serve this one: it sums no more gradients than such a call usually does.

    Those are the two of a modulation, or else the norm's parameters', and that of any `input_scale`.
    """
    if op not in NORM_OPS:
        return True
    summed = {word.partition(":")[0].removesuffix(OF_K) for word in form}.intersection(SUMMED_GRADIENTS)
    usual = 2 if "modulation" in steps or NORM_OPS[op].center else 1
    return len(summed) <= usual + ("input_scale" in steps)
