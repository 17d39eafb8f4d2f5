"""What ten times the batch costs: ours against ours."""

import statistics
import timeit
from collections.abc import Callable
from functools import partial

from benchmarks import models
from benchmarks.engines import print_header, print_row
from benchmarks.latency import HEADLINE
from relax_onnx import Session

Job = Callable[[], object]


def paired_ratio(job: Job, base: Job, seconds: float, base_calls: int) -> float:
    """The median of `job`'s time over that of the `base` calls around it, which cancels drift."""
    ratios, elapsed = [], 0.0
    before = timeit.timeit(base, number=base_calls)
    while elapsed < seconds:
        spent, after = timeit.timeit(job, number=1), timeit.timeit(base, number=base_calls)
        ratios.append(spent / ((before + after) / 2 / base_calls))
        before, elapsed = after, elapsed + spent + after
    return statistics.median(ratios)


def main() -> None:
    parser = models.parser(__doc__, HEADLINE)
    parser.add_argument("--seconds", type=float, default=40, help="spent on each ratio")
    args = parser.parse_args()
    print_header("Model", "Batch 10 / batch 1")
    for name in args.names:
        model, path = models.MODELS[name], models.fetch(name, args.dir)
        batch, *rest = model.sizes[0]
        one, ten = model.feeds(batch, *rest), model.feeds(10 * batch, *rest)
        ours = Session(path, num_threads=2)
        usual = partial(ours.run, None, one)
        growth = paired_ratio(partial(ours.run, None, ten), usual, args.seconds, base_calls=10)
        print_row(name, f"{growth:.1f}")


if __name__ == "__main__":
    main()
