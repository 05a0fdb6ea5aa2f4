"""Launch policy for the CPU device. It runs the images that Intel's GPUs do, so it starts from their policy."""

from ...._build.catalog import GemmImage
from ...._core.matrices import GemmTask
from ...._core.rows import NormTask
from ...grids import Sum
from ..configs import GemmConfig
from .base import FewRows, Policy
from .intel import Intel


class Cpu(Intel):
    streams_forward = True

    @property
    def cores(self) -> int:
        return self.limits.compute_units

    def access_elements(self, task: NormTask) -> int:
        return 1  # the CPU's compiler makes vectors across work-items, and only out of scalar accesses

    def fits_registers(self, task: NormTask, elements: int, vectors: int, lanes: int) -> bool:
        return True

    def most_vectors(self, task: NormTask) -> int:
        return 0

    def rows_per_group(self, task: NormTask, lanes: int) -> int:
        # More rows would hide from the compiler that neighbouring lanes are adjacent, which took 34 ms against 5.
        return max(1, self.limits.sub_group // lanes)

    def resident(self, task: NormTask, held: int, group_size: int) -> int:
        return 2

    def sum_geometry(self, total: Sum) -> tuple[int, int]:
        return Policy.sum_geometry(self, total)[0], 1

    def most_fused_rows(self, task: GemmTask, engine_can_run: bool) -> int:
        return 4 if task.quantised else 0  # which was 2 to 7 times as fast as making a dense copy first

    def plain_choice(self, task: GemmTask, image: GemmImage) -> FewRows:
        return FewRows(image, image.columns, splits=2)

    def few_rows_variants(self, configs: list[GemmConfig]) -> list[GemmConfig]:
        return []
