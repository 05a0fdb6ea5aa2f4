"""The op that a GEMM call becomes in a traced graph. Saved graphs name it, so its schema only grows."""

from torch import Tensor

from ..._core.layout import Tensors
from ..._core.spec import GemmSpec
from ..._runtime import selection
from .. import registry
from ..registry import Keyword
from . import programs, shapes
from .shapes import Gemm


def gemm_of(fuse: bool | None = None, keep_sum: bool = False, keep_stats: bool = False, **spec: Keyword) -> Gemm:
    return Gemm(GemmSpec(**spec), fuse, keep_sum, keep_stats)


def _gemm(tensors: list[Tensor], names: str, backend: str | None = None, **options: Keyword) -> list[Tensor]:
    return list(programs.run(gemm_of(**options), registry.named(tensors, names), selection.requested(backend)).values())


def _gemm_fake(tensors: list[Tensor], names: str, backend: str | None = None, **options: Keyword) -> list[Tensor]:
    return registry.fake_results(tensors[0], shapes.results(gemm_of(**options), registry.named(tensors, names)))


_GEMM = registry.define(
    "traced_gemm(Tensor[] tensors, str names, *, str? backend=None, bool? fuse=None, bool keep_sum=False,"
    f" bool keep_stats=False, {registry.spec_schema(GemmSpec)}) -> Tensor[]",
    _gemm,
    _gemm_fake,
)


def run(gemm: Gemm, tensors: Tensors, backend: str | None) -> Tensors:
    options = {"backend": backend, "fuse": gemm.fuse, "keep_sum": gemm.keep_sum, "keep_stats": gemm.keep_stats}
    results = _GEMM(*registry.listed(tensors), **options, **registry.keywords(gemm.spec))
    return dict(zip(shapes.result_names(gemm, tensors), results))  # noqa: B905
