"""xpunorm in ComfyUI. docs/serving.md has the custom node that calls this."""

from ._integrations.kitchen import register

__all__ = ["register"]
