"""The table of operands: every tensor that an op takes or gives.

Validation, layouts, the kernels' argument structs, fakes, what autograd saves and returns, and sharding
are all derived from it. Tensors travel in dicts, under these names.
"""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from typing import NamedTuple, TypeVar

MAX_WEIGHTS = 4  # in one launch of a fused GEMM
# `qk_norm_rope` is a norm with two sides. q's tensors have the usual names, and k's have this after them.
OF_K = "_k"

_Value = TypeVar("_Value")


class Extent(Enum):
    """What a tensor has one value for, which gives its shape."""

    ELEMENT = "each element of each row"
    COLUMN = "each element of a row, shared by all rows"
    BROADCAST = "each element, apart from the dimensions along which it is broadcast"
    TABLE = "each rotated element or pair of a head, and either each position or, broadcast, each head"
    TOKEN = "each token: the input's shape without its heads and their elements"
    BLOCK = "each block of a row, which is the whole row unless there is a block_size: (..., blocks)"
    GROUP = "each statistic of each group of each row: (..., groups, statistics)"
    SCALAR = "the whole call"
    MATRIX = "each output and input feature of a GEMM"
    WEIGHT_GROUP = "each output feature of a GEMM, and each group of its input features"
    CODE = "each of the 16 codes of a 4-bit weight"


class Dtype(Enum):
    FLOAT = "any floating-point dtype"
    FLOAT32 = "float32"
    WEIGHT = "any floating-point dtype, or beside a scale a quantised one"
    NUMBER = "any floating-point dtype, int8, uint8 or int32"
    INDEX = "int32 or int64"
    SCALE = "the spec's scale_dtype"
    OUT = "the spec's out_dtype"
    SUM = "the spec's sum_dtype"
    STATISTICS = "float64 if any tensor is, else float32"


class Gradient(Enum):
    NONE = "it has none"
    ALWAYS = "the kernels write it whenever the operand is present"
    ON_DEMAND = "written only if the operand needs it"
    AS_INPUT = "equal to the input's unless that is scaled, and written again only if it or its dtype differs"
    IN_TORCH = "no kernel writes it; it comes from torch's ops"


class Saved(Enum):
    """Whether the backward reads an operand."""

    NEVER = "never"
    ALWAYS = "always"
    WITH_OUTPUT = "where it undoes the output or makes it again: from_output, with a gate, or for modulation_scale"
    WITH_SCALE = "where input_scale needs a gradient"
    FOR_SHAPE = "never, but the shape of its gradient is taken from it"


class Operand(NamedTuple):
    name: str
    extent: Extent
    dtype: Dtype = Dtype.FLOAT
    gradient: Gradient = Gradient.NONE
    saved: Saved = Saved.NEVER
    required: bool = False
    # For a result that the caller may supply: the operands that it may be the very same memory as.
    may_replace: tuple[str, ...] = ()
    sided: bool = False  # k has one of its own
    in_sum: bool = False  # it goes into the sum that is normalised

    @property
    def has_rows(self) -> bool:
        """Whether its leading dimensions are the input's."""
        return self.extent in (Extent.ELEMENT, Extent.TOKEN, Extent.BLOCK, Extent.GROUP)


Table = dict[str, Operand]


def _table(*operands: Operand) -> Table:
    table = {}
    for each in operands:
        table[each.name] = each
        if each.sided:
            replaced = tuple(name + OF_K for name in each.may_replace)
            table[each.name + OF_K] = each._replace(
                name=each.name + OF_K, required=False, may_replace=replaced, sided=False
            )
    return table


def gradient_name(name: str) -> str:
    return f"grad_{name}"


def names(table: Table, *extents: Extent) -> tuple[str, ...]:
    """Returns the operands of those extents. k's are left out, since a kernel sees one side at a time."""
    return tuple(name for name, each in table.items() if each.extent in extents and not name.endswith(OF_K))


def _gradients(table: Table) -> Table:
    differentiable = (each for each in table.values() if each.gradient not in (Gradient.NONE, Gradient.IN_TORCH))
    return _table(*(Operand(gradient_name(each.name), each.extent, required=each.required) for each in differentiable))


NORM_INPUTS = _table(
    Operand(
        "input",
        Extent.ELEMENT,
        gradient=Gradient.ALWAYS,
        saved=Saved.WITH_SCALE,
        required=True,
        sided=True,
        in_sum=True,
    ),
    Operand("residual", Extent.ELEMENT, gradient=Gradient.AS_INPUT, in_sum=True),
    Operand("gate", Extent.ELEMENT, gradient=Gradient.ALWAYS, saved=Saved.ALWAYS),
    Operand("weight", Extent.COLUMN, gradient=Gradient.ON_DEMAND, saved=Saved.ALWAYS, sided=True),
    Operand("bias", Extent.COLUMN, gradient=Gradient.ON_DEMAND, saved=Saved.WITH_OUTPUT),
    Operand("input_bias", Extent.COLUMN, gradient=Gradient.ON_DEMAND, saved=Saved.WITH_SCALE, in_sum=True),
    Operand("scale", Extent.SCALAR, Dtype.FLOAT32),
    Operand("input_scale", Extent.BROADCAST, gradient=Gradient.ON_DEMAND, saved=Saved.ALWAYS, in_sum=True),
    Operand("modulation_scale", Extent.BROADCAST, gradient=Gradient.ON_DEMAND, saved=Saved.ALWAYS),
    Operand("modulation_shift", Extent.BROADCAST, gradient=Gradient.ON_DEMAND, saved=Saved.FOR_SHAPE),
    Operand("cos", Extent.TABLE, gradient=Gradient.IN_TORCH, saved=Saved.ALWAYS),  # without sin: (..., pairs, 2, 2)
    Operand("sin", Extent.TABLE, gradient=Gradient.IN_TORCH, saved=Saved.ALWAYS),
    Operand("positions", Extent.TOKEN, Dtype.INDEX, saved=Saved.ALWAYS),
)
NORM_RESULTS = _table(
    # Each element is read before it is written, so these two may replace what they are made from.
    Operand(
        "out",
        Extent.ELEMENT,
        Dtype.OUT,
        Gradient.ALWAYS,
        required=True,
        may_replace=("input", "gate", "modulation_scale", "modulation_shift"),
        sided=True,
    ),
    Operand("residual_out", Extent.ELEMENT, Dtype.SUM, Gradient.ALWAYS, may_replace=("residual",)),
    Operand("stats", Extent.GROUP, Dtype.STATISTICS, sided=True),
    Operand("row_scale", Extent.BLOCK, Dtype.SCALE),
    Operand("amax", Extent.SCALAR, Dtype.FLOAT32),
)
DESTINATIONS = tuple(name for name, operand in NORM_RESULTS.items() if operand.may_replace)
SUM_TERMS = tuple(name for name, operand in NORM_INPUTS.items() if operand.in_sum)
UP_TO_THE_BIAS = (*SUM_TERMS, "weight", "bias")  # with only these, the result is a plain norm of the sum
BROADCAST = names(NORM_INPUTS, Extent.BROADCAST)
ROTATION = names(NORM_INPUTS, Extent.TABLE, Extent.TOKEN)  # the two sides share these

BACKWARD_INPUTS = _table(
    *_gradients(NORM_RESULTS).values(),
    Operand("source", Extent.ELEMENT, sided=True),  # what was normalised, or with from_output the output
    *(each._replace(required=False) for each in NORM_INPUTS.values() if each.saved is not Saved.NEVER),
    NORM_RESULTS["stats"],
)
BACKWARD_RESULTS = _gradients(NORM_INPUTS)
# A work-group sums these over its own rows, and a second kernel adds those partial sums.
PARAMETER_GRADIENTS = names(BACKWARD_RESULTS, Extent.COLUMN)
BROADCAST_GRADIENTS = names(BACKWARD_RESULTS, Extent.BROADCAST)
SUMMED_GRADIENTS = (*PARAMETER_GRADIENTS, *BROADCAST_GRADIENTS)

STAGES = {"forward": NORM_INPUTS | NORM_RESULTS, "backward": BACKWARD_INPUTS | BACKWARD_RESULTS}
# The tensors that a kernel takes strides for, apart from ROTATION. The gradients that it writes are always dense.
STRIDED = {
    "forward": names(STAGES["forward"], Extent.ELEMENT, Extent.BROADCAST),
    "backward": tuple(
        name
        for name in names(BACKWARD_INPUTS, Extent.ELEMENT, Extent.BROADCAST)
        if BACKWARD_INPUTS[name].saved is not Saved.FOR_SHAPE
    ),
}


def sides(named: Mapping[str, _Value]) -> list[dict[str, _Value]]:
    """Splits named values into q's, and k's if there are any. Both then have the usual names."""
    q = {name: value for name, value in named.items() if not name.endswith(OF_K)}
    k = {name[: -len(OF_K)]: value for name, value in named.items() if name.endswith(OF_K)}
    return [q, {**k, **{name: q[name] for name in ROTATION if name in q}}] if k else [q]


def name_on(side: int, name: str) -> str:
    return name + OF_K if side and name not in ROTATION else name


def joined(each_side: Sequence[Mapping[str, _Value]]) -> dict[str, _Value]:
    """Undoes `sides`."""
    return {name_on(side, name): value for side, named in enumerate(each_side) for name, value in named.items()}


def leading_dims(operand: Operand, ranks: Mapping[str, int], rank: int) -> range:
    """Returns the dimensions of an input of that rank which an operand has, in order, before any of its own."""
    if operand.has_rows:
        return range(rank - 2 if operand.extent is Extent.TOKEN else rank)
    if operand.extent is Extent.BROADCAST:
        return range(rank - ranks[operand.name], rank)
    if operand.extent is Extent.TABLE and "positions" not in ranks:
        return range(rank - ranks[operand.name] + (0 if "sin" in ranks else 2), rank - 1)
    return range(0)


class Product(NamedTuple):
    """The names of one weight of a GEMM, and of what goes with it."""

    weight: str
    bias: str
    out: str
    scale: str
    zero_point: str
    codebook: str


def product(index: int, out: str = "") -> Product:
    """Returns the names of the weight at that place. `out` gives its product another name than the usual one."""
    parts = f"scale{index}", f"zero_point{index}", f"codebook{index}"
    return Product(f"weight{index}", f"bias{index}", out or f"out{index}", *parts)


def products_in(named: Collection[str]) -> list[Product]:
    """Returns the names for each weight that is there. A call may have more of them than one launch takes."""
    return [product(index) for index in range(len(named)) if f"weight{index}" in named]


PRODUCTS = tuple(product(index) for index in range(MAX_WEIGHTS))
GEMM_OPERANDS = _table(
    Operand("input", Extent.ELEMENT, gradient=Gradient.ON_DEMAND, saved=Saved.ALWAYS, required=True),
    Operand("input_residual", Extent.ELEMENT, gradient=Gradient.ON_DEMAND),
    Operand("input_norm_weight", Extent.COLUMN, gradient=Gradient.ON_DEMAND, saved=Saved.ALWAYS),
    *(
        Operand(each.weight, Extent.MATRIX, Dtype.WEIGHT, Gradient.ON_DEMAND, Saved.ALWAYS, required=index == 0)
        for index, each in enumerate(PRODUCTS)
    ),
    *(Operand(each.bias, Extent.COLUMN, gradient=Gradient.ON_DEMAND) for each in PRODUCTS),
    *(Operand(each.scale, Extent.WEIGHT_GROUP, saved=Saved.ALWAYS) for each in PRODUCTS),
    *(Operand(each.zero_point, Extent.WEIGHT_GROUP, Dtype.NUMBER, saved=Saved.ALWAYS) for each in PRODUCTS),
    *(Operand(each.codebook, Extent.CODE, saved=Saved.ALWAYS) for each in PRODUCTS),
    Operand("output_residual", Extent.ELEMENT, gradient=Gradient.ON_DEMAND),
    Operand("output_norm_weight", Extent.COLUMN, gradient=Gradient.ON_DEMAND, saved=Saved.ALWAYS),
    # The results.
    *(Operand(each.out, Extent.ELEMENT, Dtype.OUT, Gradient.ALWAYS) for each in PRODUCTS),
    Operand("input_sum", Extent.ELEMENT, Dtype.SUM, Gradient.ALWAYS, Saved.ALWAYS),
    Operand("output_sum", Extent.ELEMENT, Dtype.SUM, Gradient.ALWAYS, Saved.ALWAYS),
    Operand("stats", Extent.GROUP, Dtype.STATISTICS, saved=Saved.ALWAYS),  # of the norm after the product
)
# The tensors of the steps around the product, which the kernels know by these same names.
GEMM_STEP_OPERANDS = tuple(name for name in GEMM_OPERANDS if not name[-1].isdigit())
