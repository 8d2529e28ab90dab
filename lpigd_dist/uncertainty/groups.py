"""Predictions of a fit with groups: a known label has its own values, and any other the typical ones."""

import numpy as np

from lpigd_dist.calls import Array, Indices, Mask
from lpigd_dist.job.header import fold_label
from lpigd_dist.job.validation import listing
from lpigd_dist.report.result import Result
from lpigd_dist.solver.problem import Grouping, Problem
from lpigd_dist.text import counted


def row_parameters(problem: Problem, fitted: Result) -> tuple[Array, Indices]:
    """Each (n, all parameters): a row's values, and its label's place among the fit's, which is -1 for a new one."""
    thetas = np.tile([fitted.parameters[each.name] for each in problem.parameters], (len(problem.x), 1))
    codes = np.zeros(thetas.shape, np.intp)
    for j, parameter in enumerate(problem.parameters):
        for grouping in (each for each in problem.groupings if each.column == parameter.per):
            own = fitted.per[parameter.name]
            places = {label: place for place, label in enumerate(own)}
            codes[:, j] = np.array([places.get(each, -1) for each in _as_fitted(grouping, fitted)])[grouping.codes]
            thetas[:, j] = np.array([*own.values(), thetas[0, j]])[codes[:, j]]
    return thetas, codes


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
