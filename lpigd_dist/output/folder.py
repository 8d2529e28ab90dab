"""The files of the output folder, other than the journal."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from lpigd_dist.errors import LpigdError, WorkerError
from lpigd_dist.job.job import Job
from lpigd_dist.output import report
from lpigd_dist.output.files import remove_partial_files, set_aside, write_text
from lpigd_dist.output.page import Page, fit_page
from lpigd_dist.output.result import FILE as RESULT_FILE
from lpigd_dist.output.result import Result, Step
from lpigd_dist.output.standing import Standing
from lpigd_dist.solver.problem import Solution

JOB_FILE = "job.json"
JOB_FORMAT = 1
CSV_FILE, PARQUET_FILE = "fitted.csv", "fitted.parquet"
# A spreadsheet holds 1,048,576 lines. Beyond them a program reads the file, and Parquet is smaller and quicker.
MOST_CSV_ROWS = 1_048_575
# A running fit refreshes its report's data at most this often, and spends at most this share of its time on it.
REFRESH_SECONDS, REFRESH_SHARE = 2.0, 0.03


class Folder:
    def __init__(self, path: Path, job: Job) -> None:
        self.path = path
        self.holds_another_fit = False
        self._job = job
        self._has_begun = False
        self._solution: Solution | None = None
        self._last_step: list[Step] = []
        self._next_refresh = 0.0

    def _begin(self) -> None:
        """Clear away what a kill left, and what could be taken for this fit's answer if it fails."""
        if self._has_begun:
            return
        self._has_begun = True
        remove_partial_files(self.path)
        if self.holds_another_fit:
            self.keep_result()
            for name in (CSV_FILE, PARQUET_FILE, report.FILE):
                (self.path / name).unlink(missing_ok=True)

    def keep_result(self) -> None:
        """Set aside a result that this run will not improve on."""
        if (self.path / RESULT_FILE).exists():
            set_aside(self.path / RESULT_FILE)

    def note_running(self, standing: Standing, solution: Callable[[], Solution]) -> None:
        """Keep the data for `lpigd report` fresh. Cheap unless a refresh is due."""
        began = time.monotonic()
        if began < self._next_refresh:
            return
        # The solution costs a pass over the rows, and changes only with an iteration.
        if self._solution is None or standing.history[-1:] != self._last_step:
            self._solution, self._last_step = solution(), standing.history[-1:]
        current = self._solution
        message = "The fit was still running at this time. If it has since been killed, run it again to go on."
        page = fit_page(standing.result(current, "interrupted", message), standing, current.nodes, "unfinished")
        with suppress(WorkerError):  # no reason to stop the calls while the journal can still take them
            self._store(page)
        self._next_refresh = began + max(REFRESH_SECONDS, (time.monotonic() - began) / REFRESH_SHARE)

    def write_failure(self, standing: Standing, solution: Solution, error: LpigdError) -> None:
        self._store(fit_page(standing.result(solution, "interrupted", str(error)), standing, solution.nodes, "failed"))
        report.write_report(self.path)

    def write(self, result: Result, standing: Standing, solution: Solution) -> None:
        """The result comes first: it is small, and matters most."""
        self._begin()
        write_text(self.path / RESULT_FILE, result.to_json() + "\n")
        self._write_job()
        self._store(fit_page(result, standing, solution.nodes, result.status))
        report.write_report(self.path)
        fitted_file = self.path / (CSV_FILE if result.rows <= MOST_CSV_ROWS else PARQUET_FILE)
        if result.fitted is None:
            fitted_file.unlink(missing_ok=True)
        else:
            from lpigd_dist.output.fitted import write_fitted  # Polars is slow to load

            write_fitted(fitted_file, self._job.problem, result.fitted, self._job.oracle.signature)

    def _write_job(self) -> None:
        """What `predict` builds the oracle from."""
        if source := self._job.source:
            stored = {"format": JOB_FORMAT, "path": str(source.path), "text": source.text}
            write_text(self.path / JOB_FILE, json.dumps(stored | {"fingerprint": self._job.oracle.fingerprint()}))
        else:
            (self.path / JOB_FILE).unlink(missing_ok=True)

    def _store(self, page: Page) -> None:
        self._begin()
        write_text(self.path / report.DATA_FILE, json.dumps({"format": report.FORMAT} | asdict(page)))
