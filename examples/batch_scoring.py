"""Score the rows of a .npy file on a Dask cluster. The model is compiled once, here.

    python examples/batch_scoring.py model.onnx rows.npy scores.npy [--scheduler ADDRESS]

Without an address it starts two workers on this machine. Workers need relax-onnx-passes, but no
compiler, cache or model file. Needs `pip install 'dask[distributed]'`.
"""

import argparse

import numpy as np
from dask.distributed import Client

from relax_onnx import Session


def score(session: Session, rows: np.ndarray) -> np.ndarray:
    """The model's first output for its only input."""
    return session.run(None, {session.get_inputs()[0].name: rows})[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("model", "rows", "scores"):
        parser.add_argument(name)
    parser.add_argument("--scheduler", help="the address of a running cluster")
    parser.add_argument("--target", help="the oldest CPU among the workers, such as haswell")
    parser.add_argument("--batch", type=int, default=1024, help="rows in one task")
    args = parser.parse_args()

    # Dask runs a task on each core, so a run takes one thread.
    session = Session(args.model, target=args.target, num_threads=1, cache=True)
    rows = np.load(args.rows)
    batches = np.split(rows, range(args.batch, len(rows), args.batch))

    local = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with Client(args.scheduler, **({} if args.scheduler else local)) as client:
        # The pickle holds the compiled code and the weights. Each worker gets it once.
        shared = client.scatter(session, broadcast=True, hash=False)
        tasks = [client.submit(score, shared, batch) for batch in client.scatter(batches)]
        np.save(args.scores, np.concatenate(client.gather(tasks)))
    print(f"Scored {len(rows)} rows in {len(batches)} batches.")


if __name__ == "__main__":
    main()
