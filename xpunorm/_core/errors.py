"""How a backend or a planner says no. Each is raised before any launch."""


class Unsupported(RuntimeError):
    """A backend cannot run the problem that it was given."""


class NoFloat64(Unsupported):
    """The problem has a float64 tensor, and the device has no float64 arithmetic."""


class OverKernelLimit(Unsupported):
    """A compiled kernel allows smaller work-groups than its device does, and than its plan needs."""

    def __init__(self, message: str, most: int) -> None:
        super().__init__(message)
        self.most = most


class BadConfig(ValueError):
    """A launch configuration that this problem or this device rules out."""


def first_line(error: Exception) -> str:
    """Returns the first line of the error's message, which may be empty."""
    return "".join(str(error).strip().splitlines()[:1])


def require(condition: object, message: str) -> None:
    if not condition:
        raise BadConfig(message)
