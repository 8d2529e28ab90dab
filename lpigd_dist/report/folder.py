"""The files of the output folder, other than the journal."""

import json
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

from lpigd_dist.errors import JobError, LpigdError, WorkerError
from lpigd_dist.files import free_number, numbered, remove_partial_files, replacing, write_text
from lpigd_dist.job.job import Job
from lpigd_dist.report import groups, html
from lpigd_dist.report.fitted import SUFFIXES, suffix_for, write_fitted, write_fitted_shards
from lpigd_dist.report.page import Page, RowPlots, fit_page, row_plots
from lpigd_dist.report.result import FILE as RESULT_FILE
from lpigd_dist.report.result import NODES_FILE, Result, Step
from lpigd_dist.report.standing import Standing
from lpigd_dist.report.stored_job import write_job
from lpigd_dist.solver.problem import Solution

FITTED = "fitted"
FITTED_FILES = tuple(FITTED + suffix for suffix in SUFFIXES)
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
        self._job = job
        self._drawn: tuple[Solution, RowPlots] | None = None
        self._drawn_step: list[Step] = []
        self._drawing, self._noting = _Chore(), _Chore()

    def stored_result(self) -> tuple[Result, bytes] | None:
        """The result that is here, and its file's text."""
        with suppress(JobError, OSError):
            return Result.load(self.path), (self.path / RESULT_FILE).read_bytes()
        return None

    def begin(self, is_same_fit: bool) -> None:
        """Clear away what a kill left, and set aside what could be taken for this fit's answer if it fails."""
        remove_partial_files(self.path)
        if not is_same_fit:
            for file, kept in self._places_aside((RESULT_FILE, NODES_FILE, groups.FILE, *FITTED_FILES)):
                file.rename(kept)
            for name in (html.FILE, html.DATA_FILE, html.UNFINISHED_FILE):
                (self.path / name).unlink(missing_ok=True)

    def _places_aside(self, names: Sequence[str]) -> list[tuple[Path, Path]]:
        """Those of these files that exist, each with its name.N.ext. One result's files share their N."""
        every = [self.path / name for name in (RESULT_FILE, NODES_FILE, groups.FILE, *FITTED_FILES)]
        number = free_number(*every)
        return [(file, numbered(file, number)) for file in every if file.name in names and file.exists()]

    def draw_rows(self, standing: Standing, solution: Callable[[], Solution]) -> None:
        """The slow part of a running fit's report, which passes over the rows. Cheap unless it is due."""
        last_step = standing.history[-1:]
        if self._drawing.is_due and (self._drawn is None or last_step != self._drawn_step):
            with self._drawing:
                current = solution()
                self._drawn, self._drawn_step = (current, self._row_plots(current)), last_step
        self.note_running(standing)

    def note_running(self, standing: Standing) -> None:
        """Keep the counts and the timeline fresh for `lpigd report`, in a time that the rows do not add to."""
        if self._drawn and self._noting.is_due:
            solution, plots = self._drawn
            # A full disk is no reason to stop the calls while the journal can still take them.
            with self._noting, suppress(WorkerError):
                page = fit_page(standing.result(solution, "interrupted", RUNNING), standing, plots, "unfinished")
                self._store(page, html.UNFINISHED_FILE)

    def write_failure(self, standing: Standing, solution: Solution, error: LpigdError) -> None:
        result = standing.result(solution, "interrupted", str(error))
        self._store(self._page(result, standing, solution, "failed"), html.UNFINISHED_FILE)
        html.write_report(self.path)

    def _page(self, result: Result, standing: Standing, solution: Solution, verdict: str) -> Page:
        return fit_page(result, standing, self._row_plots(solution), verdict)

    def _row_plots(self, solution: Solution) -> RowPlots:
        fitted = solution.fitted_shards.sample if solution.fitted_shards else solution.fitted
        return row_plots(self._job, fitted, solution.nodes, solution.per)

    def write(self, result: Result, standing: Standing, solution: Solution) -> None:
        """After a copy of what it replaces, the result comes first: it is small, and matters most."""
        self._copy_aside(result, solution)
        with replacing(self.path / RESULT_FILE) as file:
            file.write(file_text(result))
        with replacing(self.path / NODES_FILE) as file:
            np.save(file, solution.nodes)
        if result.per:
            groups.write_per(self.path / groups.FILE, result)
        self._store(self._page(result, standing, solution, result.status), html.DATA_FILE)
        self.end()
        fitted_file = self.path / f"{FITTED}{suffix_for(result.rows)}"
        if solution.fitted_shards:
            write_fitted_shards(fitted_file, self._job.problem, solution.fitted_shards, self._job.oracle.signature)
        elif result.fitted is None:
            fitted_file.unlink(missing_ok=True)
        else:
            write_fitted(fitted_file, self._job.problem, result.fitted, self._job.oracle.signature)

    def _copy_aside(self, result: Result, solution: Solution) -> None:
        stored = self.stored_result()
        # The fitted values are large, and a run that only replays writes the same ones again.
        has_fitted = result.fitted is not None or solution.fitted_shards
        is_repeated = stored and stored[0].parameters == result.parameters and has_fitted
        for file, kept in self._places_aside(
            (RESULT_FILE, NODES_FILE, groups.FILE, *(() if is_repeated else FITTED_FILES))
        ):
            with replacing(kept) as copy, file.open("rb") as original:
                shutil.copyfileobj(original, copy)

    def end(self) -> None:
        """The run is over, and the report shows the result that is here."""
        write_job(self.path, self._job)
        (self.path / html.UNFINISHED_FILE).unlink(missing_ok=True)
        html.write_report(self.path)

    def _store(self, page: Page, name: str) -> None:
        write_text(self.path / name, json.dumps({"format": html.FORMAT} | asdict(page)))


def file_text(result: Result) -> bytes:
    return f"{result.to_json()}\n".encode()
