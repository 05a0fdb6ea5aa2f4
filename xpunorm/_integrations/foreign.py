"""Recognises the objects of optional packages, without importing those."""

import sys


def is_instance(value: object, module: str, name: str) -> bool:
    """Whether it is of the class with that name in that module. If the module is not loaded, nothing can be."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
