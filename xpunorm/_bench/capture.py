"""Finds out whether a GPU can capture work as a graph, without trying that in this process.

torch marks its random generator and its allocator before it asks the driver to record, and clears them only when a
capture ends. So after a refusal, as from Arc A's driver, every `torch.randn` on that GPU raises.
"""

import subprocess
import sys

import torch

_SECONDS = 120  # enough to import torch from a slow disk; a driver that hangs counts as one that refuses
_TRIAL = """
import sys, torch
device = torch.device(sys.argv[1])
module = getattr(torch, device.type)
module.set_device(device)
with module.stream(module.Stream(device)):
    count, graph = torch.zeros((), device=device).add_(1), getattr(module, device.type.upper() + "Graph")()
    graph.capture_begin(pool=module.graph_pool_handle())
    count.add_(1)
    graph.capture_end()
    graph.replay()
    graph.replay()
    if count.item() != 3:
        sys.exit("a replay gave a wrong result")
"""

# What `refusal` has found. A process hands this to its workers, so that they need not ask again.
found: dict[torch.device, str | None] = {}


def _try_in_a_child(device: torch.device) -> str | None:
    try:
        done = subprocess.run(
            [sys.executable, "-c", _TRIAL, str(device)],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"a trial capture did not end in {_SECONDS} seconds"
    if done.returncode == 0:
        return None
    return (done.stderr.strip().splitlines() or [f"a trial capture ended with status {done.returncode}"])[-1]


def refusal(device: torch.device) -> str | None:
    """Returns why work on that GPU cannot be captured, or None if it can."""
    if device not in found:
        has_graphs = hasattr(getattr(torch, device.type), f"{device.type.upper()}Graph")
        found[device] = _try_in_a_child(device) if has_graphs else f"this torch has no graphs on {device.type}"
    return found[device]
