"""Launch policy: the choices that differ between kinds of device, with a file for each kind."""

from ..limits import Limits
from .base import FewRows, Policy
from .cpu import Cpu
from .intel import Intel
from .nvidia import Nvidia

__all__ = ["FewRows", "Policy", "policy_for"]

_POLICIES: dict[str, type[Intel | Nvidia]] = {"intel": Intel, "nvidia": Nvidia, "cpu": Cpu}


def policy_for(limits: Limits) -> Policy:
    return _POLICIES[limits.kind](limits)
