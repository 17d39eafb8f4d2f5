"""Tokens a second for SmolLM2-135M, beside ONNX Runtime and what the memory's bandwidth allows."""

import argparse
import multiprocessing
import statistics
import subprocess
import sys
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from examples.generate import generate, read_settings

from benchmarks import models
from benchmarks.engines import open_like_ort, print_header, print_row
from benchmarks.peak import memory_limit
from relax_onnx import Session

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, STEPS, ROUNDS = (64, 1000), 32, 3

_sessions: dict[Path, Any] = {}


def export(precision: str, root: Path) -> Path:
    """By onnxruntime-genai's builder, on first use."""
    from huggingface_hub import snapshot_download

    if not (folder := root / f"smollm2_genai_{precision}").exists():
        source = snapshot_download(REPOSITORY, allow_patterns=["*.json", "*.txt", "*.safetensors"])
        unfinished = folder.with_suffix(".part")
        options = ["-i", source, "-o", unfinished, "-c", unfinished / "cache", "-p", precision]
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        subprocess.run([*builder, *options, "--extra_options", "hf_token=false"], check=True)
        unfinished.rename(folder)
    return folder


def compiled_bytes(folder: Path) -> int:
    """What a step must read. It may be less than the file, whose floats half precision may hold."""
    program = Session(folder / "model.onnx", cache=True).program_for([])
    return sum(memoryview(data).nbytes for data in program.store.values())


def timed(engine: str, folder: Path, length: int) -> tuple[float, float]:
    """The seconds for a prompt, and the median for the tokens after it."""
    if folder not in _sessions:
        _sessions[folder] = open_like_ort(engine, folder / "model.onnx")
    prompt = np.random.default_rng(0).integers(100, 10000, length).tolist()
    tokens = generate(_sessions[folder], prompt, read_settings(folder))
    time.sleep(0.2)  # the other engine's threads stop spinning
    first, *steps = (timeit.timeit(lambda: next(tokens), number=1) for _ in range(STEPS + 1))
    return first, statistics.median(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=models.DEFAULT_FOLDER)
    folders = {
        precision: export(precision, parser.parse_args().dir) for precision in ("int4", "fp32")
    }
    read, size = memory_limit()
    bandwidth = size / min(timeit.repeat(read, number=1, repeat=20))
    print_header(
        "Weights", "Prompt", "Prefill / ORT", "Tokens a second", "ORT's", "Bandwidth allows"
    )
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as ours, ProcessPoolExecutor(1, spawn) as theirs:
        for precision, folder in folders.items():
            weights = compiled_bytes(folder)
            for length in PROMPTS:
                rounds = [
                    [
                        pool.submit(timed, engine, folder, length).result()
                        for engine, pool in (("ours", ours), ("ort", theirs))
                    ]
                    for _ in range(ROUNDS + 1)
                ]
                (prefill, step), (ort_prefill, ort_step) = np.median(rounds[1:], 0)
                rates = (f"{1 / seconds:.0f}" for seconds in (step, ort_step, weights / bandwidth))
                print_row(precision, length, f"{prefill / ort_prefill:.2f}", *rates)


if __name__ == "__main__":
    main()
