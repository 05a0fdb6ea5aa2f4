"""Every SYCL kernel that is built. The planner names kernels through the same classes."""

from ctypes import Structure
from dataclasses import dataclass
from typing import NamedTuple

from .._schema import abi, formats


class Target(NamedTuple):
    format: str
    sub_group: int

    @property
    def name(self) -> str:
        return f"{self.format}{self.sub_group}"


SPIRV8, SPIRV16, PTX = TARGETS = (Target("spv", 8), Target("spv", 16), Target("ptx", 32))


@dataclass(frozen=True)
class Kernel:
    name: str
    header: str
    function: str
    args: type[Structure]
    targets: tuple[Target, ...] = TARGETS
    on_the_engine: bool = False  # on an Intel GPU it then has 256 registers, and half the threads

    @property
    def entry(self) -> str:
        return f"__sycl_kernel_{self.name}"

    def file(self, target: Target) -> str:
        return f"{self.name}.sg{target.sub_group}.{target.format}"


STREAMED = 0  # as a vector count: the row is read again for each pass, not kept in registers

# Each family is the same two bodies, with the steps that it never takes left out.
NORM, ELEMENTWISE, ROTARY = FAMILIES = ("norm", "elementwise", "rotary")
_ARGS = {
    "forward": (abi.ForwardArgs, abi.ForwardSides),
    "backward": (abi.BackwardArgs, abi.BackwardSides),
}

# For each count of elements in a vector: the counts of vectors per work-item that are built. A vector is one access,
# and in the rotary family two, so that a work-item holds both members of each pair.
VECTORS: dict[tuple[str, str], dict[int, tuple[int, ...]]] = {
    (NORM, "forward"): {
        1: (STREAMED, 8),
        4: (STREAMED, 1, 2, 3, 4, 8),
        8: (STREAMED, 1, 2, 3, 4),
        16: (STREAMED, 1, 2),
    },
    (NORM, "backward"): {1: (2, 4, 8), 4: (1, 2, 3, 4), 8: (1, 2, 3, 4)},
    (ELEMENTWISE, "forward"): {1: (4,), 4: (2,), 8: (1, 2)},
    (ELEMENTWISE, "backward"): {1: (4,), 4: (2,), 8: (1, 2)},
    (ROTARY, "forward"): {2: (STREAMED,), 8: (STREAMED, 1), 16: (STREAMED, 1)},
    (ROTARY, "backward"): {2: (2,), 8: (1,), 16: (1,)},
}
FLOAT64_VECTORS = {
    (NORM, "forward"): STREAMED,
    (NORM, "backward"): 2,
    (ELEMENTWISE, "forward"): 1,
    (ELEMENTWISE, "backward"): 1,
    (ROTARY, "forward"): STREAMED,
    (ROTARY, "backward"): 1,
}
# Only NVIDIA's work-items have the registers for these: (family, stage, elements per vector) -> more counts.
PTX_VECTORS = {
    (NORM, "forward", 1): (16,),
    (NORM, "forward", 8): (5,),
    (NORM, "backward", 1): (10,),
    (NORM, "backward", 4): (6, 8),
    (NORM, "backward", 8): (5, 8),
    (ROTARY, "forward", 16): (2,),
}


def accesses(family: str) -> int:
    """Returns how many memory accesses make up one vector."""
    return 2 if family == ROTARY else 1


def vector_counts(family: str, stage: str, elements: int, target: Target) -> tuple[int, ...]:
    """Returns the counts of vectors per work-item for which a float32 kernel is built."""
    more = PTX_VECTORS.get((family, stage, elements), ()) if target is PTX else ()
    return VECTORS[family, stage][elements] + more


def _real(float64: bool) -> tuple[str, str]:
    return ("f64", "double") if float64 else ("f32", "float")


def norm(family: str, stage: str, float64: bool, elements: int, vectors: int) -> Kernel:
    tag, real = _real(float64)
    return Kernel(
        f"{'' if family == NORM else f'{family}_'}{stage}_{tag}_{elements}x{vectors or 'n'}",
        f"norm/{stage}.hpp",
        f"{stage}<{real}, {elements}, {vectors}, xpunorm::Family::{family}>",
        _ARGS[stage][family == ROTARY],
        (PTX,) if vectors in PTX_VECTORS.get((family, stage, elements), ()) else TARGETS,
    )


def sum_partials(float64: bool) -> Kernel:
    tag, real = _real(float64)
    return Kernel(f"sum_partials_{tag}", "norm/sum_partials.hpp", f"sum_partials<{real}>", abi.SumArgs)


_PASS_ROWS = 8  # on Intel GPUs, a tile for many rows hands its sums to the epilogue this many rows at a time

SHARED_ROWS = 8  # in the quantised loop, a sub-group prepares at most this many rows, and shares them with a neighbour


class GemmImage(NamedTuple):
    """A main loop, and the most that its tile can be. Constants cut it down to what a plan asks for."""

    loop: str  # one of the main loops that are named below
    rows: int  # of a sub-group's tile
    columns: int
    sub_groups: int  # in a work-group
    accesses: int = 1  # how many reads of each of its weight rows a lane can have in flight

    @property
    def matrix(self) -> bool:
        return self.loop in (ENGINE, MANY, QUANTISED_ENGINE)

    @property
    def quantised(self) -> bool:
        return self.loop in (QUANTISED, QUANTISED_ENGINE)

    def local_bytes(self, target: Target) -> int:
        """Returns the local memory that the kernel takes, which it checks with a static assertion."""
        row = self.columns + abi.SUM_PADDING
        if self.loop == MANY:
            return 48 * 1024 if target is PTX else 4 * self.sub_groups * _PASS_ROWS * self.columns
        if self.quantised:
            prepared = abi.LINE_PIECES * SHARED_ROWS * abi.ENGINE_DEPTH // 2 if self.matrix else 0
            return 4 * (self.sub_groups * (max(self.rows * row, prepared) + self.rows) + 2 * formats.CODEBOOK_SIZE)
        scratch = (self.columns + self.rows) * abi.ENGINE_DEPTH // 2 if self.matrix and target is not PTX else 0
        return 4 * self.sub_groups * (max(self.rows * row, scratch) + self.rows)


# The main loops. Three are for few rows: in plain arithmetic on any operands, the same on aligned operands, and on the
# matrix engine. The next is for many rows, on the matrix engine.
GENERAL, PLAIN, ENGINE, MANY = "general", "plain", "engine", "many"
# In SPIR-V, these take the place of PLAIN and ENGINE for a quantised weight.
QUANTISED, QUANTISED_ENGINE = "quantised", "quantised_engine"
_INTEL_IMAGES = (GemmImage(GENERAL, 4, 2, 16), GemmImage(PLAIN, 1, 8, 32), GemmImage(PLAIN, 4, 4, 32))
GEMM_IMAGES = {
    SPIRV8: (
        *_INTEL_IMAGES,
        GemmImage(ENGINE, 8, 8, 8),
        GemmImage(ENGINE, 8, 16, 8),
        GemmImage(MANY, 16, 32, 16),
        GemmImage(QUANTISED, 4, 16, 32),
        GemmImage(QUANTISED_ENGINE, 16, 16, 16),
    ),
    SPIRV16: (
        *_INTEL_IMAGES,
        GemmImage(ENGINE, 16, 16, 8),
        GemmImage(ENGINE, 16, 32, 8),
        GemmImage(MANY, 32, 64, 16),
        GemmImage(MANY, 32, 96, 32),
        GemmImage(QUANTISED, 4, 32, 32),
        GemmImage(QUANTISED_ENGINE, 16, 32, 16),
    ),
    PTX: (
        GemmImage(GENERAL, 4, 2, 16),
        GemmImage(PLAIN, 1, 16, 16),
        GemmImage(PLAIN, 4, 8, 16),
        GemmImage(ENGINE, 16, 32, 16, 4),
        GemmImage(MANY, 32, 64, 8),
    ),
}
MATRIX_TYPES = ("bfloat16", "float16")


def gemm(image: GemmImage, element: str, target: Target) -> Kernel:
    name = f"gemm_{image.loop}_{f'{element}_' if image.matrix else ''}{image.rows}x{image.columns}"
    kind, local_bytes = f"xpunorm::Type::{element}", image.local_bytes(target)
    if image.loop == MANY:
        tile = f"ManyRowsTile<{kind}, {image.rows}, {image.columns}, {image.sub_groups}>"
        function = f"many_rows<xpunorm::{tile}, {local_bytes}>"
        return Kernel(name, "gemm/many_rows.hpp", function, abi.GemmArgs, (target,), image.matrix)
    if image.quantised:
        tile = f"QuantisedEngineTile<{kind}, {image.rows}>" if image.matrix else f"QuantisedPlainTile<{image.rows}>"
        function = f"quantised<xpunorm::{tile}, {image.sub_groups}, {local_bytes}>"
        return Kernel(name, "gemm/quantised.hpp", function, abi.GemmArgs, (target,), image.matrix)
    tile = (
        f"FewRowsTile<{kind}, {image.columns}, {image.accesses}>"
        if image.matrix
        else f"PlainTile<{image.rows}, {image.columns}>"
    )
    sizes = f"{int(image.loop != GENERAL)}, {image.sub_groups}, {local_bytes}"
    function = f"few_rows<xpunorm::{tile}, {sizes}>"
    return Kernel(name, "gemm/few_rows.hpp", function, abi.GemmArgs, (target,), image.matrix)


def dequantise(aligned: bool) -> Kernel:
    name = "dequantise" if aligned else "dequantise_general"
    return Kernel(name, "gemm/dequantise.hpp", f"dequantise<{int(aligned)}>", abi.DequantiseArgs)


KERNELS = (
    *(
        gemm(image, element, target)
        for target, images in GEMM_IMAGES.items()
        for image in images
        for element in (MATRIX_TYPES if image.matrix else ("any",))
    ),
    dequantise(True),
    dequantise(False),
    *(norm(*kind, False, e, v) for kind, built in VECTORS.items() for e, counts in built.items() for v in counts),
    *(norm(family, stage, False, e, v) for (family, stage, e), counts in PTX_VECTORS.items() for v in counts),
    *(norm(family, stage, True, accesses(family), v) for (family, stage), v in FLOAT64_VECTORS.items()),
    sum_partials(False),
    sum_partials(True),
)
