"""The table of operands: every tensor that an op takes or gives.

Validation, layouts, the kernels' argument structs, fakes, what autograd saves and returns, and sharding
are all derived from it. Tensors travel in dicts, under these names.
"""

from enum import Enum
from typing import NamedTuple

MAX_WEIGHTS = 4  # in one launch of a fused GEMM


class Extent(Enum):
    """What a tensor has one value for, which gives its shape."""

    ELEMENT = "each element of each row"
    COLUMN = "each element of a row, shared by all rows"
    ROW = "each row: (..., 1)"
    GROUP = "each statistic of each group of each row: (..., groups, statistics)"
    SCALAR = "the whole call"
    MATRIX = "each output and input feature of a GEMM"


class Dtype(Enum):
    FLOAT = "any floating-point dtype"
    FLOAT32 = "float32"
    OUT = "the spec's out_dtype"
    SUM = "the spec's sum_dtype"
    STATISTICS = "float64 if any tensor is, else float32"


class Gradient(Enum):
    NONE = "it has none"
    ALWAYS = "the kernels write it whenever the operand is present"
    ON_DEMAND = "written only if the operand needs it"
    AS_INPUT = "equal to the input's, and written again only if its dtype differs"


class Saved(Enum):
    """Whether the backward reads an operand."""

    NEVER = "never"
    ALWAYS = "always"
    WITH_OUTPUT = "where it undoes the output or makes it again: from_output, or with a gate"


class Operand(NamedTuple):
    name: str
    extent: Extent
    dtype: Dtype = Dtype.FLOAT
    gradient: Gradient = Gradient.NONE
    saved: Saved = Saved.NEVER
    required: bool = False
    # For a result that the caller may supply: the operands that it may be the very same memory as.
    may_replace: tuple[str, ...] = ()

    @property
    def has_rows(self) -> bool:
        """Whether its leading dimensions are the input's."""
        return self.extent in (Extent.ELEMENT, Extent.ROW, Extent.GROUP)


Table = dict[str, Operand]


def _table(*operands: Operand) -> Table:
    return {operand.name: operand for operand in operands}


def gradient_name(name: str) -> str:
    return f"grad_{name}"


def names(table: Table, extent: Extent) -> tuple[str, ...]:
    return tuple(name for name, operand in table.items() if operand.extent is extent)


def _gradients(table: Table) -> Table:
    differentiable = (each for each in table.values() if each.gradient is not Gradient.NONE)
    return _table(*(Operand(gradient_name(each.name), each.extent, required=each.required) for each in differentiable))


NORM_INPUTS = _table(
    Operand("input", Extent.ELEMENT, gradient=Gradient.ALWAYS, required=True),
    Operand("residual", Extent.ELEMENT, gradient=Gradient.AS_INPUT),
    Operand("gate", Extent.ELEMENT, gradient=Gradient.ALWAYS, saved=Saved.ALWAYS),
    Operand("weight", Extent.COLUMN, gradient=Gradient.ON_DEMAND, saved=Saved.ALWAYS),
    Operand("bias", Extent.COLUMN, gradient=Gradient.ON_DEMAND, saved=Saved.WITH_OUTPUT),
    Operand("input_bias", Extent.COLUMN, gradient=Gradient.ON_DEMAND),
    Operand("scale", Extent.SCALAR, Dtype.FLOAT32),
)
NORM_RESULTS = _table(
    # Each element is read before it is written, so these two may replace what they are made from.
    Operand("out", Extent.ELEMENT, Dtype.OUT, Gradient.ALWAYS, required=True, may_replace=("input", "gate")),
    Operand("residual_out", Extent.ELEMENT, Dtype.SUM, Gradient.ALWAYS, may_replace=("residual",)),
    Operand("stats", Extent.GROUP, Dtype.STATISTICS),
    Operand("row_scale", Extent.ROW, Dtype.FLOAT32),
    Operand("amax", Extent.SCALAR, Dtype.FLOAT32),
)
DESTINATIONS = tuple(name for name, operand in NORM_RESULTS.items() if operand.may_replace)

BACKWARD_INPUTS = _table(
    *_gradients(NORM_RESULTS).values(),
    Operand("source", Extent.ELEMENT, required=True),  # what was normalised, or with from_output the output
    *(operand for operand in NORM_INPUTS.values() if operand.saved is not Saved.NEVER),
    NORM_RESULTS["stats"]._replace(required=True),
)
BACKWARD_RESULTS = _gradients(NORM_INPUTS)
# A work-group sums these over its own rows, and a second kernel adds those partial sums.
PARAMETER_GRADIENTS = names(BACKWARD_RESULTS, Extent.COLUMN)

STAGES = {"forward": NORM_INPUTS | NORM_RESULTS, "backward": BACKWARD_INPUTS | BACKWARD_RESULTS}
# The tensors that a kernel takes strides for. The gradients that it writes are always dense.
STRIDED = {"forward": names(STAGES["forward"], Extent.ELEMENT), "backward": names(BACKWARD_INPUTS, Extent.ELEMENT)}


class Product(NamedTuple):
    """The names of one weight of a GEMM, and of what goes with it."""

    weight: str
    bias: str
    out: str


def product(index: int) -> Product:
    return Product(f"weight{index}", f"bias{index}", f"out{index}")


PRODUCTS = tuple(product(index) for index in range(MAX_WEIGHTS))
GEMM_INPUTS = _table(
    Operand("input", Extent.ELEMENT, gradient=Gradient.ON_DEMAND, saved=Saved.ALWAYS, required=True),
    Operand("norm_weight", Extent.COLUMN, gradient=Gradient.ON_DEMAND, saved=Saved.ALWAYS),
    Operand("residual", Extent.ELEMENT, gradient=Gradient.ON_DEMAND),
    *(
        Operand(each.weight, Extent.MATRIX, gradient=Gradient.ON_DEMAND, saved=Saved.ALWAYS, required=index == 0)
        for index, each in enumerate(PRODUCTS)
    ),
    *(Operand(each.bias, Extent.COLUMN, gradient=Gradient.ON_DEMAND) for each in PRODUCTS),
)
GEMM_RESULTS = _table(
    Operand("residual_out", Extent.ELEMENT, Dtype.SUM, Gradient.ALWAYS, Saved.ALWAYS),
    Operand("stats", Extent.GROUP, Dtype.STATISTICS, saved=Saved.ALWAYS),
    *(Operand(each.out, Extent.ELEMENT, Dtype.OUT, Gradient.ALWAYS) for each in PRODUCTS),
)
GEMM_OPERANDS = GEMM_INPUTS | GEMM_RESULTS
