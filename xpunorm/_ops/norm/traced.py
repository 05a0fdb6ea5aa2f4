"""The ops that a norm becomes in a traced graph. Saved graphs name them, so their schemas only grow."""

from torch import Tensor

from ..._core.dtypes import BY_NAME, dtype_name
from ..._core.layout import Tensors
from ..._core.spec import NormSpec
from ..._runtime import selection
from .. import registry
from ..registry import Keyword
from . import programs
from .shapes import Backward, Forward, backward_results, forward_results, result_names

_SPEC = registry.spec_schema(NormSpec)


def forward_of(keep_sum: bool = False, keep_stats: bool = False, **spec: Keyword) -> Forward:
    return Forward(NormSpec(**spec), keep_sum, keep_stats)


def _norm(tensors: list[Tensor], names: str, backend: str | None = None, **options: Keyword) -> list[Tensor]:
    results = programs.run_forward(forward_of(**options), registry.named(tensors, names), selection.requested(backend))
    return list(results.values())


def _norm_fake(tensors: list[Tensor], names: str, backend: str | None = None, **options: Keyword) -> list[Tensor]:
    return registry.fake_results(tensors[0], forward_results(forward_of(**options), registry.named(tensors, names)))


_NORM = registry.define(
    "traced_norm(Tensor[] tensors, str names, *, str? backend=None, bool keep_sum=False, bool keep_stats=False,"
    f" {_SPEC}) -> Tensor[]",
    _norm,
    _norm_fake,
)


def norm(forward: Forward, tensors: Tensors, backend: str | None) -> Tensors:
    spec, keep_sum, keep_stats = forward
    options = registry.keywords(spec)
    results = _NORM(*registry.listed(tensors), backend=backend, keep_sum=keep_sum, keep_stats=keep_stats, **options)
    return dict(zip(result_names(forward, tensors), results))  # noqa: B905


def _norm_into(
    tensors: list[Tensor], destinations: list[Tensor], names: str, backend: str | None = None, **spec: Keyword
) -> None:
    programs.run_forward(
        forward_of(**spec), registry.named(tensors + destinations, names), selection.requested(backend)
    )


_NORM_INTO = registry.define(
    f"traced_norm_into(Tensor[] tensors, Tensor(a!)[] destinations, str names, *, str? backend=None, {_SPEC}) -> ()",
    _norm_into,
    lambda *args, **kwargs: None,
)


def norm_into(spec: NormSpec, tensors: Tensors, destinations: Tensors, backend: str | None) -> None:
    """`destinations` has `out`, and `residual_out` if that is wanted."""
    # A tensor that is overwritten is listed only among the destinations, or the schema would call it unchanged.
    read = {name: t for name, t in tensors.items() if not any(t is each for each in destinations.values())}
    written = [
        "=".join([own, *[name for name, t in tensors.items() if t is each]]) for own, each in destinations.items()
    ]
    names, options = " ".join([*read, *written]), registry.keywords(spec)
    _NORM_INTO(list(read.values()), list(destinations.values()), names, backend=backend, **options)


def _backward_of(wanted: str, from_output: bool = False, **spec: Keyword) -> Backward:
    """`wanted` is such as "grad_input:bfloat16 grad_weight:float32"."""
    pairs = [each.split(":") for each in wanted.split()]
    return Backward(NormSpec(**spec), tuple((name, BY_NAME[dtype]) for name, dtype in pairs), from_output)


def _norm_backward(tensors: list[Tensor], names: str, backend: str | None = None, **options: Keyword) -> list[Tensor]:
    # Not the ambient backend: the forward's was resolved when the forward ran.
    backend = backend or selection.from_environment()
    return list(programs.run_backward(_backward_of(**options), registry.named(tensors, names), backend).values())


def _norm_backward_fake(
    tensors: list[Tensor], names: str, backend: str | None = None, **options: Keyword
) -> list[Tensor]:
    return registry.fake_results(tensors[0], backward_results(_backward_of(**options), registry.named(tensors, names)))


_NORM_BACKWARD = registry.define(
    "traced_norm_backward(Tensor[] tensors, str names, *, str? backend=None, str wanted, bool from_output=False,"
    f" {_SPEC}) -> Tensor[]",
    _norm_backward,
    _norm_backward_fake,
)


def norm_backward(backward: Backward, tensors: Tensors, backend: str | None) -> Tensors:
    wanted = " ".join([f"{name}:{dtype_name(dtype)}" for name, dtype in backward.wanted])
    options = {"backend": backend, "wanted": wanted, "from_output": backward.from_output}
    results = _NORM_BACKWARD(*registry.listed(tensors), **options, **registry.keywords(backward.spec))
    return {name: result for (name, _), result in zip(backward.wanted, results)}  # noqa: B905
