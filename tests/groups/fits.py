"""Fits with groups without workers, and SciPy's of the same problems."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import least_squares
from scipy.sparse import csr_array
from threadpoolctl import threadpool_limits

from lpigd_dist.calls import Calls, Replies, drive
from lpigd_dist.solver.groups.driver import GroupSolver
from lpigd_dist.solver.problem import Grouping, Method, Solution


@dataclass
class Fit:
    solution: Solution
    calls: int


def grouping(codes, column="g"):
    return Grouping(column, tuple(map(str, range(codes.max() + 1))), codes)


@threadpool_limits.wrap(limits=1, user_api="blas")
def fit(problem, model, **method):
    """`model` takes one theta for each row."""
    solver, sizes = GroupSolver(problem, Method(**method)), []

    def answer(calls):
        if not isinstance(calls, Calls):
            return None
        sizes.append(len(calls))
        lines = np.diff(calls.offsets)
        x = np.repeat(calls.x, lines, axis=0)
        x = x if calls.along is None else np.hstack([np.vstack(calls.along), x])
        with np.errstate(all="ignore"):
            return Replies(model(x, np.repeat(calls.thetas[calls.theta_index], lines, axis=0)).reshape(len(x), -1))

    drive(solver.steps(), answer)
    return Fit(solver.solution(), sum(sizes))


def changed(problem, name, **fields):
    return replace(problem, parameters=tuple(replace(e, **fields) if e.name == name else e for e in problem.parameters))


def by_scipy(problem, model, **options):
    """Each parameter's values and their errors, and the calls, with every value as a parameter of its own."""
    codes, n = {each.column: each.codes for each in problem.groupings}, len(problem.x)
    columns = [codes[each.per] if each.per else np.zeros(n, int) for each in problem.parameters]
    counts = np.array([each.max() + 1 for each in columns])
    index, calls = np.column_stack(columns) + np.cumsum(counts) - counts, []
    start, low, high = (
        np.repeat([getattr(e, key) for e in problem.parameters], counts) for key in ("start", "min", "max")
    )
    x = problem.x if problem.along is None else np.hstack([problem.along, problem.x])

    def residuals(u):
        calls.append(n)
        return model(x, u[index]) - problem.y[:, 0]

    sparsity = csr_array((np.ones(index.size), (np.repeat(np.arange(n), len(counts)), index.ravel())))
    end = least_squares(residuals, start, bounds=(low, high), jac_sparsity=sparsity, x_scale="jac", **options)
    errors = np.sqrt(np.diag(np.linalg.inv((end.jac.T @ end.jac).toarray())) * 2 * end.cost / (n - len(start)))
    return np.split(end.x, np.cumsum(counts)[:-1]), np.split(errors, np.cumsum(counts)[:-1]), sum(calls)


def found(problem, solution):
    """Each parameter's values and their errors."""
    per = {each.parameter: each for each in solution.per}
    names = [each.name for each in problem.parameters]
    values = [per[name].values if name in per else solution.theta[[j]] for j, name in enumerate(names)]
    return values, [per[name].stderr if name in per else solution.stderr[[j]] for j, name in enumerate(names)]


def assert_near(problem, solution, values, errors):
    assert solution.status == "converged", solution.message
    for ours, theirs, error in zip(found(problem, solution)[0], values, errors, strict=True):
        misses = (ours - theirs) / error
        assert np.sqrt(np.mean(misses**2)) < 0.1
        assert np.abs(misses).max() < 0.5
