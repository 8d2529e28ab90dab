"""Predictions of a fit with groups: a known label has its own values, and any other the typical ones."""

from dataclasses import replace

import numpy as np

from lpigd_dist.calls import Array, Mask
from lpigd_dist.job.header import fold_label
from lpigd_dist.job.validation import listing
from lpigd_dist.report.result import Result
from lpigd_dist.solver.asking import Asking, alongside
from lpigd_dist.solver.problem import Grouping, Problem
from lpigd_dist.text import counted

NO_BANDS = "A fit with parameters for each group gives no bands. `per_stderr` has the errors of the groups' values."


def predict_groups(problem: Problem, fitted: Result, accuracy: Array) -> Asking[Array]:
    """(n, q). Rows with the same values are interpolated together, and all share their rounds."""
    from lpigd_dist.solver.groups.layout import split_by_groups
    from lpigd_dist.solver.inference.predict import predict

    thetas = np.tile([fitted.parameters[each.name] for each in problem.parameters], (len(problem.x), 1))
    for j, parameter in enumerate(problem.parameters):
        for grouping in (each for each in problem.groupings if each.column == parameter.per):
            own = fitted.per[parameter.name]
            thetas[:, j] = np.array([own.get(each, thetas[0, j]) for each in _as_fitted(grouping, fitted)])[
                grouping.codes
            ]
    thetas, which = np.unique(thetas, axis=0, return_inverse=True)
    order, whole = np.argsort(which.ravel(), kind="stable"), split_by_groups(problem)
    parts = np.split(order, np.cumsum(np.bincount(which.ravel()))[:-1])
    bare = replace(whole, y=None, sigma=None, censored=None, groupings=())
    by_row = {
        name: array for name in ("x", "group", "along", "row_numbers") if (array := getattr(bare, name)) is not None
    }
    problems = (replace(bare, **{name: array[rows] for name, array in by_row.items()}) for rows in parts)
    values = np.empty((len(order), len(problem.outputs)))
    values[order] = np.vstack(
        (yield from alongside([predict(*each, accuracy) for each in zip(problems, thetas, strict=True)]))
    )
    return values


def typical_rows(problem: Problem, fitted: Result) -> tuple[Mask, list[str]]:
    """The rows that have some typical value for want of their own, and what says so."""
    typical, notes = np.zeros(len(problem.x), bool), []
    for grouping in problem.groupings:
        new = np.array([label == "" for label in _as_fitted(grouping, fitted)])
        typical |= new[grouping.codes]
        if new.any():
            labels = [label for label, is_new in zip(grouping.labels, new, strict=True) if is_new and label]
            why = f"the fit had no {grouping.column} {listing(labels)}" if labels else f"no {grouping.column} is given"
            notes.append(f"The typical values are used for {counted(int(new[grouping.codes].sum()), 'row')}: {why}.")
    return typical, notes


def _as_fitted(grouping: Grouping, fitted: Result) -> list[str]:
    """Each label as the fit spelled it, or else empty. A file's 2.0 may be an array's 2."""
    known = next(fitted.per[name] for name, column in fitted.per_column.items() if column == grouping.column)
    numbers = {fold_label(label): label for label in known if label.replace(".", "").removeprefix("-").isdigit()}
    return [label if label in known else numbers.get(fold_label(label), "") for label in grouping.labels]
