"""What a planner is and returns, and the arithmetic that the planners share."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Generic, TypeVar

from .._core.errors import require
from .._core.layout import Layout

Settings = Mapping[str, int]  # some or all of a configuration's fields, as tuning files give them


@dataclass(frozen=True)
class Config:
    """A launch configuration. Each planner has a subclass, with a field for each of its settings."""


@dataclass(frozen=True)
class DeviceLimits:
    """What every planner knows of a device. Each backend has a subclass, with what else its own need."""

    name: str
    float64: bool = field(default=True, kw_only=True)
    native_fp8: bool = field(default=False, kw_only=True)  # it converts to float8 with one instruction


Call = TypeVar("Call")
Limits = TypeVar("Limits", bound=DeviceLimits)
_Task = TypeVar("_Task")
_Config = TypeVar("_Config", bound=Config)


@dataclass(frozen=True)
class Plan(Generic[Call]):
    """The calls of kernels that run a task, in order, and the temporary tensors that pass between them."""

    calls: list[Call]
    scratch: dict[str, Layout] = field(default_factory=dict)


class Planner(Generic[_Task, Limits, Call]):
    """Joins a planner's three pure functions, so that their callers deal in settings and not in configurations."""

    def __init__(
        self,
        default_config: Callable[[_Task, Limits, Settings], _Config],
        candidates: Callable[[_Task, Limits], list[_Config]],
        plan: Callable[[_Task, _Config, Limits], Plan[Call]],
    ) -> None:
        """Takes the three functions. `default_config` sees the settings, since one can change the others' defaults."""

        def config_with(task: _Task, limits: Limits, settings: Settings) -> _Config:
            known = asdict(config := default_config(task, limits, settings))
            for name in settings:
                require(name in known, f"config has no setting {name!r}; the settings here are {', '.join(known)}")
            return replace(config, **settings)

        def plan_with(task: _Task, limits: Limits, settings: Settings) -> Plan[Call]:
            return plan(task, config_with(task, limits, settings), limits)

        def completed(task: _Task, limits: Limits, settings: Settings) -> dict[str, int]:
            return asdict(config_with(task, limits, settings))

        def settings_to_try(task: _Task, limits: Limits) -> list[dict[str, int]]:
            return [*map(asdict, dict.fromkeys([default_config(task, limits, {}), *candidates(task, limits)]))]

        self.plan, self.completed, self.candidates = plan_with, completed, settings_to_try


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def is_power_of_two(n: int) -> bool:
    return n == next_power_of_two(n)
