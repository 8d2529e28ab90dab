"""The one loop that joins the solver, the journal and the workers."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from threadpoolctl import threadpool_limits

from lpigd_dist.backends import open_backend
from lpigd_dist.calls import Calls, Replies, drive
from lpigd_dist.errors import LpigdError, OracleError, WorkerError
from lpigd_dist.files import LOG_FILE
from lpigd_dist.imports import importing
from lpigd_dist.interruption import Interruption
from lpigd_dist.job.job import Job
from lpigd_dist.journal.database import open_journal
from lpigd_dist.journal.keys import fit_key, former_model_key, model_key
from lpigd_dist.journal.record import JournalRecord, LeftPath, Record
from lpigd_dist.journal.schema import FORMAT
from lpigd_dist.oracles.interference import Interference
from lpigd_dist.oracles.unlisted import UnlistedFiles
from lpigd_dist.report import rerun
from lpigd_dist.report.answer import Status
from lpigd_dist.report.folder import Folder, file_text
from lpigd_dist.report.progress import Progress, open_progress
from lpigd_dist.report.result import Callback, Result
from lpigd_dist.report.standing import Standing
from lpigd_dist.rounds import UNCHECKED, Rounds, Watcher
from lpigd_dist.solver.problem import Iteration, Solution
from lpigd_dist.streaming.table import StreamedJob, is_streamed
from lpigd_dist.workers.scheduler import BudgetSpent, Load, Scheduler, Span

if TYPE_CHECKING:
    from lpigd_dist.failed_rows.solver import RowDroppingSolver
    from lpigd_dist.solver.groups.driver import GroupSolver

    Solver = RowDroppingSolver | GroupSolver


def run_job(
    job: Job,
    *,
    out: Path | None = None,
    callback: Callback | None = None,
    fresh: bool = False,
    progress: bool = False,
) -> Result:
    """Fit the job, resuming from the journal in `out` if there is one.

    After Ctrl-C or SIGTERM it writes its result, and raises a KeyboardInterrupt that has it as `result`.
    """
    standing = Standing(job)
    with Interruption() as interruption, ExitStack() as stack:
        record, folder = Record(), None
        if out is not None:
            folder = Folder(Path(out).absolute(), job)
            journal = stack.enter_context(
                open_journal(folder.path, model_key(job.oracle), fresh, former_model_key(job.oracle))
            )
            key = fit_key(job.problem, job.method)
            record = JournalRecord(
                journal, key, job.oracle.signature.width, job.problem.parameters, UnlistedFiles(job.oracle)
            )
        with open_progress(standing, progress) as display:
            fit = _Fit(standing, record, folder, display, interruption, callback)
            status, message = fit.run()
        result = replace(fit.finish(status, message), folder=folder.path if folder else None)
    # A signal that came too late to stop this fit must still stop a loop over fits.
    if status == "interrupted" or interruption.was_signalled:
        stop = KeyboardInterrupt()  # not a subclass, for which Python would not end as a shell expects of Ctrl-C
        stop.result = result  # type: ignore[attr-defined]
        raise stop
    return result


class _Fit(Watcher):
    """One run of a fit."""

    def __init__(
        self,
        standing: Standing,
        record: Record,
        folder: Folder | None,
        progress: Progress,
        interruption: Interruption,
        callback: Callback | None,
    ) -> None:
        self._job = standing.job
        self._interruption = interruption
        self._standing = standing
        self._record = record
        self._folder = folder
        self._progress = progress
        self._callback = callback
        self._rounds: Rounds | None = None
        self._solver: Solver | None = None
        self._solution: Solution | None = None
        self._has_folder_begun = False
        self._converged: Result | None = None  # what an earlier run of this fit left in the folder
        self._is_check = False  # whether this run cannot just repeat the one that found that answer

    def run(self) -> tuple[Status, str]:
        job, log = self._job, self._folder.path / LOG_FILE if self._folder else None
        with ExitStack() as stack:
            try:
                backend = stack.enter_context(closing(open_backend(job.oracle, job.run, log)))
                self._interruption.listen()  # Ray sets its own handler when it starts
                with self._interruption.delayed(), importing():  # an import that is cut short may be beyond repair
                    _solver_class(job)  # while the workers start, and before the limit, which must see SciPy's BLAS
                # Threads change the order of a BLAS sum, which would tie the answer to the machine's count of cores.
                stack.enter_context(threadpool_limits(1, user_api="blas"))
                scheduler = Scheduler(backend, job.oracle.signature.width, job.timeout, job.run.duplicates)
                self._rounds = Rounds(backend, scheduler, self._record, job.method.max_calls, self)
                ending = self._solve(self._rounds)
            except BudgetSpent as spent:
                reason = f"Stopped by max_calls = {job.method.max_calls:,}: {spent}."
                ending = "budget", f"{reason} {self._go_on('Raise it and run again')}"
            except KeyboardInterrupt:
                ending = "interrupted", f"Stopped by a signal. {self._go_on('Run it again')}"
            except Interference as error:
                ending = "stalled", str(error)
            except (OracleError, WorkerError) as error:
                self._interruption.hold_back()
                self._report_failure(error)
                raise
            finally:
                self._interruption.hold_back()
            # The solver's shards may live on the backend, so it is asked while that is open.
            self._solution = self._solution or self._best_so_far()
            self._begin_folder()
            if self._rounds:
                self._record.commit(self._rounds.oracle_calls)
        self._record.workers_ended()
        return ending

    def _best_so_far(self) -> Solution:
        """A run that stops while it is still replaying has the journal's last theta for its answer."""
        unreached = self._record.unreached_theta()
        if unreached is None and self._solver:
            return self._solver.solution()
        problem = self._job.problem.started_at(unreached)
        return _solver_class(self._job)(problem, self._job.method).solution()

    def _go_on(self, how: str) -> str:
        if self._folder is None:
            return "With an output folder, a fit can go on where it stopped."
        return f"{how} to go on."

    def _solve(self, rounds: Rounds) -> tuple[Status, str]:
        """Run solvers until one has had a fair chance. Each new one replays what the journal holds for it."""
        rounds.resume()
        self._begin_folder()
        while True:
            problem = self._job.problem.started_at(self._record.rewind())
            method = replace(self._job.method, tolerance=self._tolerance)
            self._solver = _solver_class(self._job)(
                problem,
                method,
                rounds.width,
                rounds.backend.shards,
                self._record.stored_calls,
                self._record.earlier_paths,
            )
            try:
                self._drive(self._solver, rounds)
            except LeftPath:
                self._announce_check()
                self._record.leave_path(self._job.method.tolerance, self._converged.theta if self._converged else None)
                continue
            except OracleError as error:
                if not isinstance(error, Interference) and self._record.retry_failures(however_old=True):
                    continue
                raise
            solution = self._solver.solution()
            if solution.status == "stalled" and self._record.retry_failures(however_old=False):
                continue
            self._solution = solution
            if rounds.is_unchecked:
                raise BudgetSpent(UNCHECKED)
            assert solution.status != "running"
            return solution.status, solution.message

    def _begin_folder(self) -> None:
        """Find out whose result the folder holds. It comes after the spot-check, which may find another model."""
        if self._folder is None or self._has_folder_begun:
            return
        self._has_folder_begun = True
        stored = self._folder.stored_result()
        written_in = stored and self._record.result_format(stored[1], stored[0].theta)
        self._folder.begin(is_same_fit=bool(written_in))
        if stored and written_in and stored[0].status == "converged":
            self._converged = stored[0]
            if written_in < FORMAT:
                self._announce_check()

    def _announce_check(self) -> None:
        if self._converged and not self._is_check:
            self._is_check = True
            self._progress.say(rerun.CHECKING)

    @property
    def _tolerance(self) -> float:
        return self._record.recorded_tolerance or self._job.method.tolerance

    def _drive(self, solver: "Solver", rounds: Rounds) -> None:
        rounds.rounds = 0
        self._standing.history.clear()

        def answer(asked: Calls | Iteration) -> Replies | None:
            if isinstance(asked, Calls):
                return rounds.answer(asked)
            self._accept(asked)
            solver.set_tolerance(self._tolerance)
            return None

        drive(solver.steps(), answer)
        if self._tolerance != self._job.method.tolerance:
            raise LeftPath  # it has ended early, and to a tolerance that no longer holds

    def _accept(self, iteration: Iteration) -> None:
        self._record.accept(iteration.theta, self._job.method.tolerance)
        self._count()
        step = self._standing.add_step(iteration)
        self._show()
        if self._callback:
            self._callback(step)

    def pause(self) -> None:
        if self._folder and self._solver:
            self._count()
            self._folder.draw_rows(self._standing, self._solver.solution)

    def tick(self, load: Load) -> None:
        self._count()
        self._show()

    def worked(self, span: Span) -> None:
        if self._folder:
            self._standing.timeline.add(span)

    def _count(self) -> None:
        if self._rounds:
            self._rounds.count(self._standing)

    def _show(self) -> None:
        self._interruption.check()
        self._progress.update()
        if self._folder:
            self._folder.note_running(self._standing)

    def _report_failure(self, error: LpigdError) -> None:
        self._count()
        if self._folder and self._solver:
            with suppress(WorkerError):  # a full disk must not hide the first error
                self._folder.write_failure(self._standing, self._solver.solution(), error)

    def finish(self, status: Status, message: str) -> Result:
        assert self._solution
        self._count()
        result = self._standing.result(self._solution, status, message, self._record.warnings)
        if self._folder is None:
            return result
        if self._converged:
            if rerun.is_worse(result, self._converged, self._standing.tolerance):
                self._folder.end()
                return rerun.kept(result, self._converged)
            result = rerun.compared(result, self._converged, self._is_check)
        self._record.note_result(file_text(result))
        self._folder.write(result, self._standing, self._solution)
        return result


def _solver_class(job: Job) -> "Callable[..., Solver]":
    """It comes with SciPy, whose import takes as long as a worker's start."""
    if job.problem.has_groups:
        from lpigd_dist.solver.groups.driver import GroupSolver

        return GroupSolver
    if isinstance(job, StreamedJob) or is_streamed(job.problem, job.method):
        from lpigd_dist.streaming.solver import StreamedSolver

        return partial(StreamedSolver, table=job.table if isinstance(job, StreamedJob) else None)
    from lpigd_dist.failed_rows.solver import RowDroppingSolver

    return RowDroppingSolver
