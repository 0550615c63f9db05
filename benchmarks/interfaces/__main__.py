"""CPU time and peak memory of small and large jobs, through the command, Python and the studio.

    python -m benchmarks.interfaces [--only CASE...] [--sizes small large] [--interfaces command python studio]

The inputs are synthetic. The first table has the basic jobs, each with an empty feature cache. In the second, the `run`
on each input starts with an empty cache, and the jobs after it use its features and its results. A cell there is:

- Command: the whole process.
- Python: the call, in a new process that has loaded the model. On a small input it is the second call.
- Studio: the server, from the request to the result. This needs Linux.
"""

import tempfile
from pathlib import Path

from benchmarks.interfaces import basics, features
from benchmarks.interfaces.runners import INTERFACES, measure_jobs
from benchmarks.measurement import activate_cold_cache
from benchmarks.reporting import create_parser, print_table_header, print_table_row

SIZES = ("small", "large")


def main() -> None:
    case_names = [*basics.CASES, *features.CASES]
    parser = create_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=case_names, default=case_names)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--workers", type=int, default=2, help="for the first table; the second uses all cores")
    parser.add_argument("--keep", type=Path, help="a new directory in which the inputs and results are kept")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_directory:
        scratch_directory = (arguments.keep or Path(temporary_directory)).absolute()
        activate_cold_cache(scratch_directory)
        if basic_names := [name for name in arguments.only if name in basics.CASES]:
            print_table_header("Job", "Interface", "CPU s", "Wall s", "Peak MB")
            for name in basic_names:
                basics.CASES[name](basics.BenchmarkContext(scratch_directory, arguments.workers))
            print()
        if feature_names := [name for name in arguments.only if name in features.CASES]:
            print_table_header("Input", "Job", *(f"{name.capitalize()}, CPU s / MB" for name in INTERFACES))
            for name in feature_names:
                for size in arguments.sizes:
                    directory = scratch_directory / f"{name}-{size}"
                    (directory / "images").mkdir(parents=True)
                    scenario = features.CASES[name](directory, size == "large")
                    rows = measure_jobs(scenario, arguments.interfaces, call_count=2 if size == "small" else 1)
                    for index, (title, cells) in enumerate(rows.items()):
                        print_table_row("" if index else scenario.title, title, *cells)


if __name__ == "__main__":
    main()
