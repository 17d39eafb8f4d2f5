"""How latency suffers on busy cores: beside a second session, a second process, or other work.

python -m benchmarks.contention [NAME ...]
"""

import contextlib
import multiprocessing
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import models
from benchmarks.engines import open_like_ort
from benchmarks.models import Feeds

SECONDS = 3.0
THREADS = 2

_SPAWN = multiprocessing.get_context("spawn")


def _serve(engine: str, path: Path, feeds: Feeds, is_ready: Any, is_done: Any) -> None:
    session = open_like_ort(engine, path, THREADS)
    while not is_done.is_set():
        session.run(None, feeds)
        is_ready.set()


def _compute(is_ready: Any, is_done: Any) -> None:
    is_ready.set()
    while not is_done.is_set():
        sum(range(1_000_000))


@contextlib.contextmanager
def _beside(kind: Any, task: Any, *arguments: Any) -> Iterator[None]:
    is_ready, is_done = _SPAWN.Event(), _SPAWN.Event()
    (neighbour := kind(target=task, args=(*arguments, is_ready, is_done))).start()
    try:
        is_ready.wait(600)
        yield
    finally:
        is_done.set()
        neighbour.join()


def measure(engine: str, path: Path, feeds: Feeds) -> dict[str, float]:
    """The mean milliseconds of a run, in each company."""
    session = open_like_ort(engine, path, THREADS)

    def mean_ms() -> float:
        times, end = [], time.perf_counter() + SECONDS
        while (start := time.perf_counter()) < end:
            session.run(None, feeds)
            times.append(time.perf_counter() - start)
        return 1e3 * statistics.mean(times)

    session.run(None, feeds)
    found = {"alone": mean_ms()}
    for name, kind in (("session", threading.Thread), ("process", _SPAWN.Process)):
        with _beside(kind, _serve, engine, path, feeds):
            found[f"a second {name}"] = mean_ms()
    with contextlib.ExitStack() as stack:
        for _ in range(THREADS):
            stack.enter_context(_beside(_SPAWN.Process, _compute))
        found["busy loops"] = mean_ms()
    return found


def compare(name: str, path: Path, feeds: Feeds) -> None:
    for engine in ("ours", "ort"):
        with ProcessPoolExecutor(1, _SPAWN) as child:
            found = child.submit(measure, engine, path, feeds).result()
        alone = found.pop("alone")
        beside = "; ".join(f"{company} {ms / alone:.1f} times" for company, ms in found.items())
        print(f"{name}, {engine}: {alone:.1f} ms alone; beside {beside}")


def main() -> None:
    args = models.parser(__doc__, ["mobilenetv2_12", "minilm"]).parse_args()
    for name in args.names:
        model = models.MODELS[name]
        compare(name, models.fetch(name, args.dir), model.feeds(*model.sizes[0]))


if __name__ == "__main__":
    main()
