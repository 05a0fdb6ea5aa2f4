"""An activation times another tensor: as a norm's gate, or as `glu`."""

from torch.fx import Node

from .... import functional
from ...._core.spec import GELUS
from ..nodes import Arguments, argument, first, keywords, kind, pairs
from ..rewriter import Rewriter
from ..values import constant, dtype, is_like, same, shape, value
from .casts import last_cast, narrowest, private
from .norms import is_of_last_dim

_GELUS = {approximate: name for name, approximate in GELUS.items()}
_NARROWEST = 8  # a vector of 16-bit elements
_OF_A_GATED_NORM = {"input", "weight", "eps", "weight_offset", "group_size", "out_dtype", "backend"}


def _activation(node: Node | None) -> str | None:
    if node is not None and kind(node) == "gelu":
        return _GELUS.get(argument(node, 1, "approximate", "none"))
    return kind(node) if kind(node) in ("silu", "sigmoid") else None


def norm_gate(norm: Node, activated: Node | None) -> Arguments | None:
    """Returns the arguments of `gated_rms_norm`, if that can be the norm with this gate."""
    arguments = {name: each for name, each in norm.kwargs.items() if name != "normalized_shape"}
    fits = norm.target is functional.rms_norm and is_of_last_dim(norm) and arguments.keys() <= _OF_A_GATED_NORM
    if not fits or kind(activated) not in ("silu", "sigmoid") or not is_like(activated, norm):
        return None
    return arguments | {"gate": narrowest(first(activated)), "activation": _activation(activated)}


def before_norms(rewriter: Rewriter) -> None:
    for norm in rewriter.each(functional.rms_norm):
        for input, activated in pairs(private(keywords(norm)["input"]), "mul"):
            if is_like(input, norm) and (arguments := norm_gate(norm, private(activated))):
                arguments |= {"input": narrowest(input), "gate_first": True}
                rewriter.call({(): norm}, [arguments["input"]], functional.gated_rms_norm, arguments)
                break


def suit_our_kernel(*operands: Node) -> bool:
    """Whether our kernel beats torch's with no norm to do: on rows of one fixed width, which it reads in place."""
    width = constant(shape(operands[0])[-1]) or 0
    return width >= _NARROWEST and all(same(value(each).stride()[-1:], [1]) for each in operands)


def on_their_own(rewriter: Rewriter) -> None:
    for product in rewriter.each("mul"):
        for activated, up in ((private(a), b) for a, b in pairs(product, "mul") if is_like(b, product)):
            if (activation := _activation(activated)) and is_like(activated, product):
                out, gate, up = last_cast(product), narrowest(first(activated)), narrowest(up)
                arguments = {"gate": gate, "up": up, "activation": activation, "out_dtype": dtype(out)}
                if suit_our_kernel(gate, up):
                    rewriter.call({(): out}, [gate], functional.glu, arguments)
                break
