"""The two backends that `torch.compile` finds by entry point."""

import warnings
from collections.abc import Callable, Mapping

from torch.fx import GraphModule

from ... import _compat
from ..._runtime import selection
from . import report

Run = Callable[..., object]
Options = Mapping[str, object] | None
_REPLAYING = "reduce-overhead"


class Rewritten:
    """A graph that has been rewritten to our ops. Calling it runs it as it is, or replays it."""

    def __init__(self, module: GraphModule, replay: bool) -> None:
        # Imported here, so that only those who compile wait for the rules to load.
        from ..replay.replayer import Replayer
        from . import checkpoints, passes

        self._found = passes.rewrite(module)
        checkpoints.restore_random_state(module)
        self._module, self._replayer = module, Replayer(module) if replay else None

    def __call__(self, *arguments: object) -> object:
        why: str | None = "replay was not asked for"
        with report.inside_a_graph():
            if self._replayer is None:
                results = self._module.forward(*arguments)
            else:
                results, why = self._replayer(arguments)
        report.note(self._found._replace(replay=why))
        return results

    def release(self) -> None:
        if self._replayer is not None:
            self._replayer.release()


def xpunorm(module: GraphModule, inputs: object, *, mode: str | None = None, options: Options = None) -> Run:
    """Rewrites the graph to our ops, and runs it as it is. With `mode="reduce-overhead"`, a GPU replays it."""
    if options or mode not in (None, "default", _REPLAYING):
        ignored = f'options, and any mode but "{_REPLAYING}"'
        warnings.warn(f'backend="xpunorm" ignores {ignored}, which are for "xpunorm_inductor"', stacklevel=2)
    return Rewritten(module, replay=mode == _REPLAYING).__call__


def xpunorm_inductor(module: GraphModule, inputs: object, *, mode: str | None = None, options: Options = None) -> Run:
    """Rewrites the graph to our ops, and has Inductor compile what is left."""
    from . import passes

    inductor = _compat.inductor(mode, options)
    passes.rewrite(module)
    with selection.scope(None):  # nothing guards this graph on `use_backend`, so its ops ask in each call
        return inductor(module, inputs)
