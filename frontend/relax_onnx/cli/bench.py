"""`relax-onnx bench`: how fast is it, and what takes the time?"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from relax_onnx.cli import options, terminal


@click.command()
@options.model
@options.inputs
@options.shapes
@options.dims
@options.seed
@click.option("--runs", type=click.IntRange(min=1), help="[default: as many as take two seconds]")
@click.option(
    "--top", type=click.IntRange(min=0), default=10, show_default=True, help="Kernels to list."
)
@options.target
@options.threads
@options.rules
@options.as_json
def bench(
    path: Path,
    inputs: tuple[str, ...],
    shapes: dict[str, list[int | str]],
    dims: dict[str, int],
    seed: int,
    runs: int | None,
    top: int,
    target: str | None,
    threads: int | None,
    rule_files: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Time a model beside ONNX Runtime, and list its slowest kernels and kinds of kernel.

    Inputs that are not given are made up. MODEL may be a compiled library, which is timed alone.
    """
    from relax_onnx.cli import models
    from relax_onnx.diagnosis import timing
    from relax_onnx.loading import load_model
    from relax_onnx.runtime.library import is_library

    session = models.open_session(path, target, threads, rule_files)
    model = None if is_library(path) else load_model(path)
    graph = model.proto.graph if model else None
    samples = models.Samples(session.signature.inputs, graph, inputs, shapes, dims, seed)
    feeds = samples.feeds()
    with terminal.step("Timing relax-onnx"):
        with samples.blamed(lambda longer: session.run(None, longer)):
            session.run(None, feeds)
        own = timing.latency(lambda: session.run(None, feeds), runs)
        kernels = timing.kernel_times(session, feeds) if top else []
    with terminal.step("Timing ONNX Runtime"):
        peer = timing.ort_latency(model, feeds, session.num_threads, runs)
    report = {
        "threads": session.num_threads,
        "inputs": {name: terminal.type_text(value) for name, value in feeds.items()},
        "relax_onnx": asdict(own),
        "ort": None if isinstance(peer, str) else asdict(peer),
        "ort_skipped": peer if isinstance(peer, str) else None,
        "kernels": [*map(asdict, kernels[:top])],
        "kinds": [*map(asdict, timing.by_kind(kernels))],
    }
    (terminal.print_json if as_json else _print)(report)


def _print(report: dict[str, Any]) -> None:
    terminal.table(("input", "type"), report["inputs"].items())
    if kernels := report["kernels"]:
        rows = ((f"{k['ms']:.3f}", f"{k['share']:.1%}", k["kernel"], k["node"]) for k in kernels)
        terminal.table(("ms", "share", "kernel", "node"), rows)
    if kinds := report["kinds"]:
        totals = ((f"{k['ms']:.3f}", f"{k['share']:.1%}", k["kind"], k["nodes"]) for k in kinds)
        terminal.table(("ms", "share", "kind of kernel", "nodes"), totals)
    own, peer = report["relax_onnx"], report["ort"]
    terminal.table(
        ("engine", "median ms", "min ms", "p90 ms", "runs", "threads"),
        (
            (
                name,
                *(f"{t[k]:.3f}" for k in ("median_ms", "min_ms", "p90_ms")),
                t["runs"],
                report["threads"],
            )
            for name, t in (("relax-onnx", own), ("ONNX Runtime", peer))
            if t
        ),
    )
    if peer:
        terminal.say(
            f"relax-onnx takes {own['median_ms'] / peer['median_ms']:.2f} of ONNX Runtime's time."
        )
    else:
        terminal.say(f"ONNX Runtime was not timed: {report['ort_skipped']}")
