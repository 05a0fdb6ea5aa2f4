"""Spreads compilation over processes, while only one of them at a time uses the device for timing."""

import gc
import multiprocessing
import queue
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.synchronize import Barrier, Lock
from typing import TypeVar

import torch

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_EXIT_SECONDS = 10


def release_memory() -> None:
    """Gives the driver what torch has cached. torch never reuses the memory of a graph that is gone."""
    for module in (torch.cuda, torch.xpu):
        if module.is_initialized():
            gc.collect()  # a graph that only a cycle holds would keep its memory
            module.empty_cache()


def _measured(measure: Callable[[_Item], _Result], item: _Item) -> _Result:
    result = measure(item)
    release_memory()
    return result


def _work(
    warm: Callable[[_Item], object],
    measure: Callable[[_Item], object],
    items: Sequence[tuple[int, _Item]],
    barrier: Barrier,
    turn: Lock,
    results: "multiprocessing.Queue[tuple[int | None, object]]",
) -> None:
    try:
        for _, item in items:
            warm(item)
            release_memory()
        barrier.wait()
        with turn:
            for at, item in items:
                results.put((at, _measured(measure, item)))
        barrier.wait()  # a process that ends keeps the driver busy, which would slow the one that measures next
    except Exception:
        results.put((None, traceback.format_exc()))


def measure_all(
    warm: Callable[[_Item], object], measure: Callable[[_Item], _Result], items: Sequence[_Item], jobs: int
) -> Iterator[tuple[_Item, _Result]]:
    """Yields each item with measure(item), in any order. With several jobs, every item is warmed up first."""
    if min(jobs, len(items)) <= 1:
        return ((item, _measured(measure, item)) for item in items)
    return _in_processes(warm, measure, items, min(jobs, len(items)))


def measure_apart(
    warm: Callable[[_Item], object], measure: Callable[[_Item], _Result], items: Sequence[_Item], jobs: int
) -> Iterator[tuple[_Item, _Result]]:
    """Does what `measure_all` does, with a new process for each item, `jobs` of them at a time."""
    for first in range(0, len(items), jobs):
        yield from _in_processes(warm, measure, some := items[first : first + jobs], len(some))


def _in_processes(
    warm: Callable[[_Item], object], measure: Callable[[_Item], _Result], items: Sequence[_Item], jobs: int
) -> Iterator[tuple[_Item, _Result]]:
    context = multiprocessing.get_context("spawn")
    shared = (context.Barrier(jobs), context.Lock(), results := context.Queue())
    shares = [list(enumerate(items))[first::jobs] for first in range(jobs)]
    processes = [context.Process(target=_work, args=(warm, measure, share, *shared)) for share in shares]
    for process in processes:
        process.start()
    try:
        remaining = len(items)
        while remaining:
            try:
                at, result = results.get(timeout=1)
            except queue.Empty:
                if any(process.exitcode for process in processes):
                    raise RuntimeError("a measuring process died") from None
                continue
            if at is None:
                raise RuntimeError(f"a measuring process failed:\n{result}")
            remaining -= 1
            yield items[at], result
        for process in processes:
            process.join(_EXIT_SECONDS)  # killed now, it would leak its semaphores
    finally:
        for process in processes:
            process.kill()
