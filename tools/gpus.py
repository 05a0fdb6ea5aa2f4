"""Profiles of the Intel GPUs, by their names in `ocloc`. `make driver` holds them to what Intel's driver reports."""

from xpunorm._backends.sycl.limits import Limits
from xpunorm._build.catalog import KERNELS, MATRIX_TYPES, Kernel

_KB = 1024

GPUS = {
    "dg2-g10": Limits("Arc A770", "intel", 512, 1024, 64 * _KB, (8, 16, 32), MATRIX_TYPES, float64=False),
    "mtl-h": Limits("Meteor Lake", "intel", 128, 1024, 64 * _KB, (8, 16, 32), ()),
    "pvc": Limits("Data Center GPU Max", "intel", 512, 1024, 128 * _KB, (16, 32), MATRIX_TYPES),
    "bmg": Limits("Arc B580", "intel", 160, 1024, 128 * _KB, (16, 32), MATRIX_TYPES),
    "lnl-m": Limits("Lunar Lake", "intel", 64, 1024, 128 * _KB, (16, 32), MATRIX_TYPES),
    "ptl-h": Limits("Panther Lake", "intel", 96, 1024, 128 * _KB, (16, 32), MATRIX_TYPES),
}
H100 = Limits("NVIDIA H100", "nvidia", 132, 1024, 48 * _KB, (32,), MATRIX_TYPES, native_fp8=True)
# Slices, cores in each, and vector engines in each core. The driver has no card to ask, so it is told.
TOPOLOGIES = {
    "dg2-g10": (8, 4, 16),
    "mtl-h": (2, 4, 16),
    "pvc": (4, 16, 8),
    "bmg": (5, 4, 8),
    "lnl-m": (2, 4, 8),
    "ptl-h": (2, 6, 8),
}


def images_for(limits: Limits) -> list[Kernel]:
    """Returns the built kernels that a GPU can run."""
    usable = (each for each in KERNELS if limits.float64 or "f64" not in each.name)
    return [
        each for each in usable if limits.target in each.targets and (limits.matrix_types or not each.on_the_engine)
    ]
