"""How a backend or a planner says no. Each is raised before any launch."""


class Unsupported(RuntimeError):
    """This backend cannot run this problem."""


class OverKernelLimit(Unsupported):
    """A compiled kernel allows smaller work-groups than its device does, and than its plan needs."""

    def __init__(self, message: str, most: int) -> None:
        super().__init__(message)
        self.most = most


class BadConfig(ValueError):
    """A launch configuration that this problem or this device rules out."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise BadConfig(message)
