"""What pickles of patched models name. It is public so that it stays, and is not for calling."""

from ._integrations.patch.swap import patched_module

__all__ = ["patched_module"]
