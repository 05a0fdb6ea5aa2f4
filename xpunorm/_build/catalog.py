"""Every SYCL kernel that is built. The planner names kernels through the same classes."""

from ctypes import Structure
from dataclasses import dataclass
from typing import NamedTuple

from .._schema import abi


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

# Elements per vector -> the vector counts per work-item that are built. A vector is one access, and in the rotary
# family two, so that a work-item holds both members of each pair.
VECTORS: dict[tuple[str, str], dict[int, tuple[int, ...]]] = {
    (NORM, "forward"): {1: (STREAMED, 8), 4: (STREAMED, 1, 2, 3, 4, 8), 8: (STREAMED, 1, 2, 3, 4), 16: (STREAMED, 1, 2)},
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
PTX_VECTORS = {(NORM, "forward", 1): (16,), (NORM, "backward", 4): (6, 8), (ROTARY, "forward", 16): (2,)}


def accesses(family: str) -> int:
    """In a vector."""
    return 2 if family == ROTARY else 1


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


class GemmShape(NamedTuple):
    """A work-group's share of a GEMM: `across` x `splits` sub-groups, each with one tile."""

    rows: int
    tile_columns: int
    tile_depth: int
    across: int
    splits: int = 1
    depth_lanes: int = 0  # 0 on the matrix engine; see plain_tile.hpp

    @property
    def matrix(self) -> bool:
        return not self.depth_lanes

    @property
    def columns(self) -> int:
        return self.tile_columns * self.across

    @property
    def depth(self) -> int:
        return self.tile_depth * self.splits

    def local_bytes(self, target: Target) -> int:
        """gemm.hpp asserts that this is what it takes."""
        depth = self.depth
        pass_rows = (16 if target is PTX else 8) if self.matrix else min(self.rows, 8)
        staged = self.rows * (depth + abi.CHUNK) * (2 if self.matrix else 4)
        if self.matrix and target is PTX:
            staged += 2 * self.columns * self.splits * (self.tile_depth + abi.CHUNK)
        return max(staged, 4 * self.splits * pass_rows * self.columns) + 4 * self.rows * (depth // abi.CHUNK + 1)


def _plain_shapes(lanes: int) -> tuple[GemmShape, ...]:
    return (
        GemmShape(1, 2, lanes * 32, across=4, depth_lanes=lanes),
        GemmShape(16, lanes // 4, 128, across=8, depth_lanes=8),
        GemmShape(8, lanes * 2, 64, across=128 // lanes, depth_lanes=1),
        GemmShape(8, lanes * 4, 64, across=256 // lanes, depth_lanes=1),
    )


# For decoding, for many rows, and then as wide as local memory allows, for a norm after the GEMM.
GEMM_SHAPES = {
    SPIRV8: (*_plain_shapes(8), GemmShape(16, 16, 64, 1, 8), GemmShape(16, 16, 64, 8), GemmShape(8, 32, 64, 32)),
    SPIRV16: (*_plain_shapes(16), GemmShape(16, 16, 64, 1, 8), GemmShape(32, 32, 64, 4), GemmShape(16, 64, 64, 16)),
    PTX: (
        *_plain_shapes(32),
        GemmShape(1, 4, 1024, across=4, depth_lanes=32),
        GemmShape(1, 2, 2048, across=4, depth_lanes=32),
        GemmShape(1, 1, 4096, across=8, depth_lanes=32),
        GemmShape(16, 16, 64, 1, 8),
        GemmShape(16, 16, 64, 2, 4),
        GemmShape(16, 16, 64, 3, 4),
        GemmShape(16, 16, 128, 2, 3),
        GemmShape(16, 16, 64, 4, 4),
        GemmShape(64, 32, 64, 4),
        GemmShape(32, 80, 16, 8),
    ),
}
MATRIX_TYPES = ("bfloat16", "float16")


def gemm(shape: GemmShape, element: str, target: Target) -> Kernel:
    sizes = f"{shape.rows}, {shape.tile_columns}, {shape.tile_depth}"
    if shape.matrix:
        engine, tile = element, f"MatrixTile<xpunorm::Type::{element}, {sizes}>"
    else:
        engine, tile = "plain", f"PlainTile<{sizes}, {shape.depth_lanes}>"
    function = f"gemm<xpunorm::{tile}, {shape.across}, {shape.splits}, {shape.local_bytes(target)}>"
    return Kernel(
        f"gemm_{engine}_{shape.rows}x{shape.columns}x{shape.depth}", "gemm/gemm.hpp", function, abi.GemmArgs, (target,)
    )


KERNELS = (
    *(
        gemm(shape, element, target)
        for target, shapes in GEMM_SHAPES.items()
        for shape in shapes
        for element in (MATRIX_TYPES if shape.matrix else ("any",))
    ),
    *(norm(*kind, False, e, v) for kind, built in VECTORS.items() for e, counts in built.items() for v in counts),
    *(norm(family, stage, False, e, v) for (family, stage, e), counts in PTX_VECTORS.items() for v in counts),
    *(norm(family, stage, True, accesses(family), v) for (family, stage), v in FLOAT64_VECTORS.items()),
    sum_partials(False),
    sum_partials(True),
)
