"""The `lpigd` command. Each command imports what it needs when it runs, so that --help answers at once."""

import gc
import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import lpigd_dist
from lpigd_dist.cli import (
    bench_calls,
    bench_coverage,
    bench_honesty,
    bench_paper,
    bench_record,
    bench_uncertainty,
    bench_workers,
    check,
    fit,
    init,
    results,
    serve,
    theory,
    uncertainty,
)
from lpigd_dist.cli.status import BAD_INPUT, FAILED, INTERRUPTED
from lpigd_dist.errors import JobError, LpigdError

# Plain help, as importing rich would double its time.
app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
bench = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Measure calls, dispatch and scaling.")

COMMANDS: list[Callable[..., None]] = [
    fit.demo,
    init.init,
    check.check,
    fit.fit,
    results.predict,
    uncertainty.profile,
    uncertainty.sample,
    uncertainty.compare,
    results.report,
    serve.serve,
    theory.theory,
]
BENCHMARKS: list[Callable[..., None]] = [
    bench_calls.calls,
    bench_record.record,
    bench_honesty.honesty,
    bench_coverage.coverage,
    bench_uncertainty.uncertainty,
    bench_calls.nist,
    bench_calls.rows,
    bench_paper.paper,
    bench_workers.dispatch,
    bench_workers.scaling,
]
for command in COMMANDS:
    app.command()(command)
for command in BENCHMARKS:
    bench.command()(command)
app.add_typer(bench, name="bench")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"lpigd {lpigd_dist.__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
def _lpigd(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Fit a costly simulator to many measurements with few calls, in parallel.

    Exit status: 0 converged, 1 the oracle or the workers failed, 2 bad input, 3 ended short of the tolerance,
    130 interrupted.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a finished fit must not fail on a name in its table
    try:
        app(prog_name="lpigd")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except (LpigdError, OSError) as error:
        print(f"lpigd: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT if isinstance(error, JobError) else FAILED)
    except MemoryError:
        print("lpigd: out of memory. Use fewer rows or workers, or a larger machine.", file=sys.stderr)
        sys.exit(FAILED)
    finally:
        gc.freeze()  # Python would search all that is imported for garbage as it exits
