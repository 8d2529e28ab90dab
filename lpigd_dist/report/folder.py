"""The files of the output folder, other than the journal."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

from lpigd_dist.errors import LpigdError, WorkerError
from lpigd_dist.files import remove_partial_files, replacing, set_aside, write_text
from lpigd_dist.job.job import Job
from lpigd_dist.report import html
from lpigd_dist.report.fitted import SUFFIXES, suffix_for, write_fitted
from lpigd_dist.report.page import Page, RowPlots, fit_page, row_plots
from lpigd_dist.report.result import FILE as RESULT_FILE
from lpigd_dist.report.result import NODES_FILE, Result, Step
from lpigd_dist.report.standing import Standing
from lpigd_dist.solver.problem import Solution

JOB_FILE = "job.json"
JOB_FORMAT = 1
FITTED = "fitted"
RUNNING = "The fit was still running at this time. If it has since been killed, run it again to go on."
# A running fit refreshes its report's data at most this often, and spends at most this share of its time on it.
REFRESH_SECONDS, REFRESH_SHARE = 2.0, 0.03


class _Chore:
    """Times what is done inside it, and says when that may be done again."""

    _next = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    def __enter__(self) -> None:
        self._began = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._next = self._began + max(REFRESH_SECONDS, (time.monotonic() - self._began) / REFRESH_SHARE)


class Folder:
    def __init__(self, path: Path, job: Job) -> None:
        self.path = path
        self.holds_another_fit = False
        self._job = job
        self._has_begun = False
        self._drawn: tuple[Solution, RowPlots] | None = None
        self._drawn_step: list[Step] = []
        self._drawing, self._noting = _Chore(), _Chore()

    def _begin(self) -> None:
        """Clear away what a kill left, and what could be taken for this fit's answer if it fails."""
        if self._has_begun:
            return
        self._has_begun = True
        remove_partial_files(self.path)
        if self.holds_another_fit:
            self.keep_result()
            for name in (*(FITTED + suffix for suffix in SUFFIXES), html.FILE):
                (self.path / name).unlink(missing_ok=True)

    def keep_result(self) -> None:
        """Set aside a result that this run will not improve on."""
        if (self.path / RESULT_FILE).exists():
            set_aside(self.path / RESULT_FILE)

    def draw_rows(self, standing: Standing, solution: Callable[[], Solution]) -> None:
        """The slow part of a running fit's report, which passes over the rows. Cheap unless it is due."""
        last_step = standing.history[-1:]
        if self._drawing.is_due and (self._drawn is None or last_step != self._drawn_step):
            with self._drawing:
                current = solution()
                self._drawn, self._drawn_step = (
                    (current, row_plots(self._job, current.fitted, current.nodes)),
                    last_step,
                )
        self.note_running(standing)

    def note_running(self, standing: Standing) -> None:
        """Keep the counts and the timeline fresh for `lpigd report`, in a time that the rows do not add to."""
        if self._drawn and self._noting.is_due:
            solution, plots = self._drawn
            # A full disk is no reason to stop the calls while the journal can still take them.
            with self._noting, suppress(WorkerError):
                self._store(fit_page(standing.result(solution, "interrupted", RUNNING), standing, plots, "unfinished"))

    def write_failure(self, standing: Standing, solution: Solution, error: LpigdError) -> None:
        self._write_report(standing.result(solution, "interrupted", str(error)), standing, solution, "failed")

    def _write_report(self, result: Result, standing: Standing, solution: Solution, verdict: str) -> None:
        self._store(fit_page(result, standing, row_plots(self._job, solution.fitted, solution.nodes), verdict))
        html.write_report(self.path)

    def write(self, result: Result, standing: Standing, solution: Solution) -> None:
        """The result comes first: it is small, and matters most."""
        self._begin()
        write_text(self.path / RESULT_FILE, result.to_json() + "\n")
        with replacing(self.path / NODES_FILE) as file:
            np.save(file, solution.nodes)
        self._write_job()
        self._write_report(result, standing, solution, result.status)
        fitted_file = self.path / f"{FITTED}{suffix_for(result.rows)}"
        if result.fitted is None:
            fitted_file.unlink(missing_ok=True)
        else:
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
        write_text(self.path / html.DATA_FILE, json.dumps({"format": html.FORMAT} | asdict(page)))
