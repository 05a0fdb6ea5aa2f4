"""`torch.ops.xpunorm.<name>` for each public function. Each decomposes into the traced ops.

A schema is made from its function's signature, so a new keyword goes at the end of that. A schema cannot say
"sometimes writes" or "sometimes a tuple". So `out=` is the `.out` overload, in-place forms end in an
underscore, a number as `input_scale` is the `.scalar` overload, and the number of results is fixed.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence

from torch import Tensor

from . import functional
from ._core.spec import Activation, GluActivation, HeadNorm, Rounding
from ._ops.registry import SCHEMA_TYPES, Keyword, define_composite, schema_default
from ._schema.ops import ADD_NORM_LINEAR, LINEAR, NORM_LINEAR, NORM_OPS, NormOp

_TYPES = SCHEMA_TYPES | {Sequence[int]: "SymInt[]", Tensor | float | None: "Tensor?", HeadNorm: "str?"}
_TYPES[GluActivation | None] = "str?"
_TYPES |= dict.fromkeys((Rounding, Activation, GluActivation), "str")
_SCALED_BY = {"": {}, ".scalar": {"input_scale": "float"}}  # each overload's suffix, and its types
_IN_THE_NAME = ("out", "inplace", "return_residual")  # the choice of op stands for these
# The fields of a `QuantizedWeight` beside its data, as a `.quantized` overload takes them for all its weights.
_WEIGHT_PARTS = {"scale": "Tensor[]", "zero_point": "Tensor?[]?", "codebook": "Tensor?[]?", "high_first": "bool[]?"}
_NO_GRADIENT = (*_IN_THE_NAME, "memory_efficient")


def _define(
    name: str,
    function: Callable[..., object],
    returns: str,
    *,
    without: Collection[str] = _IN_THE_NAME,
    types: Mapping[str, str] | None = None,
    run: Callable[..., object] | None = None,
    first: Sequence[str] = (),
    last: Sequence[str] = (),
) -> None:
    """Defines an op from a function's signature.

    `types` replace the signature's own. `run` takes the function's place, and may have more keywords, which come
    `first` or `last`.
    """
    words: list[str] = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in words:
            words += ["*", *first]
        if each.name not in without:
            kind = (types or {}).get(each.name) or _TYPES[each.annotation]
            required = each.default is each.empty or "!" in kind or (each.default is None and "?" not in kind)
            words.append(f"{kind} {each.name}" if required else f"{kind} {each.name}={schema_default(each.default)}")
    define_composite(f"{name}({', '.join([*words, *last])}) -> {returns}", run or function)


def _with_out(name: str, function: Callable[..., Tensor]) -> None:
    def write(*args: Keyword, **kwargs: Keyword) -> None:
        function(*args, **kwargs)

    _define(name, function, "Tensor")
    _define(f"{name}.out", function, "()", without=["memory_efficient"], types={"out": "Tensor(a!)"}, run=write)


def _with_residual(name: str, function: Callable[..., tuple[Tensor, Tensor]]) -> None:
    def write_both(*args: Keyword, **kwargs: Keyword) -> None:
        function(*args, **kwargs, inplace=True)

    def write_residual(*args: Keyword, **kwargs: Keyword) -> Tensor:
        return function(*args, **kwargs, inplace="residual")[0]

    both, residual = {"input": "Tensor(a!)", "residual": "Tensor(b!)"}, {"residual": "Tensor(a!)"}
    for overload, scale in _SCALED_BY.items():
        _define(name + overload, function, "(Tensor, Tensor)", types=scale)
        _define(f"{name}_{overload}", function, "()", without=_NO_GRADIENT, types=both | scale, run=write_both)
        _define(
            f"{name}_residual_{overload}",
            function,
            "Tensor",
            without=_NO_GRADIENT,
            types=residual | scale,
            run=write_residual,
        )


def _quantised(name: str, function: Callable[..., functional.Quantized]) -> None:
    def run(input: Tensor, *args: Keyword, **kwargs: Keyword) -> tuple[Tensor, ...]:
        data, scale, amax, residual_out = function(input, *args, **kwargs)
        # An op's results may not be its arguments, or None.
        scale = scale if kwargs.get("scale") is None else scale.clone()
        return data, scale, amax, input.new_empty(0) if residual_out is None else residual_out

    _define(name, function, "(Tensor, Tensor, Tensor, Tensor)", run=run)


def _rotary(name: str, function: Callable[..., tuple[Tensor, Tensor | None]]) -> None:
    def q_alone(q: Tensor, k: Tensor | None, *args: Keyword, **kwargs: Keyword) -> Tensor:
        if k is not None:
            raise ValueError(f"{name}.single: k must be None")
        return function(q, k, *args, **kwargs)[0]

    def writing(run: Callable[..., object]) -> Callable[..., None]:
        def write(*args: Keyword, **kwargs: Keyword) -> None:
            run(*args, **kwargs, inplace=True)

        return write

    _define(name, function, "(Tensor, Tensor)", types={"k": "Tensor"})
    _define(f"{name}.single", function, "Tensor", run=q_alone)
    _define(f"{name}_", function, "()", types={"q": "Tensor(a!)", "k": "Tensor(b!)"}, run=writing(function))
    _define(f"{name}_.single", function, "()", types={"q": "Tensor(a!)"}, run=writing(q_alone))


def _elementwise(name: str, function: Callable[..., Tensor]) -> None:
    for overload, scale in _SCALED_BY.items():
        if NORM_OPS[name].adds or not overload:
            _define(name + overload, function, "Tensor", types=scale)


def _linears(name: str, function: Callable[..., object]) -> None:
    parameters = list(inspect.signature(function).parameters)
    adds, at = "residual" in parameters, parameters.index("weight")

    def with_list(*args: Keyword, **kwargs: Keyword) -> object:
        returned: Keyword = function(*args, **kwargs)
        out = returned[0] if adds else returned
        outs = [out] if isinstance(out, Tensor) else list(out)
        return (outs, returned[1]) if adds else outs

    def with_parts(*args: Keyword, **kwargs: Keyword) -> object:
        parts = {part: given for part in _WEIGHT_PARTS if (given := kwargs.pop(part, None)) is not None}
        if any(len(given) != len(args[at]) for given in parts.values()):
            raise ValueError(f"{name}.quantized: weight and {', '.join(parts)} must have one length")
        weights = [
            functional.QuantizedWeight(data, **{part: given[index] for part, given in parts.items()})
            for index, data in enumerate(args[at])
        ]
        return with_list(*args[:at], weights, *args[at + 1 :], **kwargs)

    one, several = {"weight": "Tensor", "bias": "Tensor?"}, {"weight": "Tensor[]", "bias": "Tensor?[]?"}
    _define(name, function, "(Tensor, Tensor)" if adds else "Tensor", without=["glu"], types=one)
    returns = "(Tensor[], Tensor)" if adds else "Tensor[]"
    _define(f"{name}.list", function, returns, types=several, run=with_list)
    parts = [f"{kind} {part}{'=None' * kind.endswith('?')}" for part, kind in _WEIGHT_PARTS.items()]
    # A released schema may only grow at its end, and it had the first two.
    _define(f"{name}.quantized", function, returns, types=several, run=with_parts, first=parts[:2], last=parts[2:])


def _gemms() -> None:
    def with_sum(*args: Keyword, **kwargs: Keyword) -> tuple[Tensor, Tensor]:
        return functional.linear_rms_norm(*args, **kwargs, return_residual=True)

    for name in (LINEAR, NORM_LINEAR, ADD_NORM_LINEAR):
        _linears(name, getattr(functional, name))
    _define("linear_rms_norm", functional.linear_rms_norm, "Tensor")
    _define("linear_rms_norm.residual", functional.linear_rms_norm, "(Tensor, Tensor)", run=with_sum)


def _norm(name: str, op: NormOp) -> None:
    function = getattr(functional, name)
    if op.elementwise or op.rotary:
        (_rotary if op.rotary else _elementwise)(name, function)
    else:
        (_quantised if op.quantised else _with_residual if op.adds else _with_out)(name, function)


for _name, _op in NORM_OPS.items():
    _norm(_name, _op)
_gemms()
