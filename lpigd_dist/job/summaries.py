"""Rows that sum up other rows. They have numbers in every column, so only a label or arithmetic gives them away."""

import re
from collections.abc import Iterable, Sequence
from typing import NoReturn

import numpy as np
import polars as pl

from lpigd_dist.calls import Array, Indices
from lpigd_dist.errors import JobError
from lpigd_dist.job.block import Block, Mask
from lpigd_dist.job.schema import DataTable
from lpigd_dist.job.validation import SHOWN, shown

TOTALS = r"(grand |sub-? ?)?tota(ls?|le|al)|sums?|summe|somme|suma|gesamt|合計|合计|итого"
MEANS = r"means?|averages?|avg|mittelwert|moyenne|平均"
OTHERS = r"count|anzahl|n|sd|std|std?\.? ?dev|standard deviation|median|min|minimum|max|maximum"
LABEL = rf"(?i)(^|[\s(])({TOTALS}|{MEANS}|{OTHERS})($|[\s:.)=])"
LONGEST_LABEL = 60  # bytes; longer text is a remark
FEWEST_ROWS = 7  # in fewer rows, such as 0, 1, 2, 3, the next is too often their sum by chance
ROUNDING = 1e-6  # a spreadsheet's sum is printed about this well
END_ROWS = 5  # a block of summaries at one end of a table is no longer
DESIGN_LEVELS = 5  # of each factor in a central composite design
TRIED = 200  # labelled rows whose arithmetic is checked


def find_labels(columns: Iterable[pl.Series], lines: Indices) -> pl.DataFrame:
    """The `line` and `text` of the cells that may mark a summary."""
    labels = [pl.DataFrame({"line": lines[:0], "text": pl.Series(dtype=pl.String)})]
    for cells in columns:
        if not cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False).has_nulls():
            continue
        found = (cells.str.contains(LABEL) & (cells.str.len_bytes() <= LONGEST_LABEL)).fill_null(False)
        labels.append(pl.DataFrame({"line": lines[found.to_numpy()], "text": cells.filter(found).str.strip_chars()}))
    return pl.concat(labels)


def _labelled_rows(block: Block) -> tuple[Indices, list[str]]:
    """A label that most rows carry names what they measure, so it does not count."""
    assert block.labels is not None
    labels = block.labels.filter(np.isin(block.labels["line"].to_numpy(), block.lines, kind="table"))
    labels = labels.filter(pl.len().over("text") <= len(block.lines) / 2).unique("line", keep="first").sort("line")
    return np.searchsorted(block.lines, labels["line"]), labels["text"].to_list()


def refuse_summaries(block: Block, data: DataTable, where: str) -> None:
    """`block` holds numbers."""
    names = [name for name in (*data.inputs, *data.trajectory, *data.outputs) if name in block.cells]
    columns = {name: block.cells[name].to_numpy() for name in names if name not in data.categories}
    if not columns:
        return
    rows, labels = _labelled_rows(block)
    measured = [columns[name] for name in data.outputs if name in columns] or list(columns.values())
    if 0 < len(rows) < len(block.lines) and (found := _labelled(rows, labels, measured, _declared(block, data))):
        reason = f": {shown(labels[found[0]])} marks a summary of other rows, not a measurement"
        _refuse(where, block.lines[rows[found]].tolist(), reason, data, "change its label")
    if len(columns) > 1 and len(block.lines) > FEWEST_ROWS:
        inputs = [name not in data.outputs for name in columns]
        for side, step in (("above", 1), ("below", -1)):
            ordered = [values[::step] for values in columns.values()]
            for word, row in (("sums", _row_of_sums(ordered)), ("means", _row_of_means(ordered, inputs))):
                if row is not None:
                    reason = f" holds the {word} of the lines {side}, so it is no measurement"
                    _refuse(where, [int(block.lines[::step][row])], reason, data, "move it among the others")


def _refuse(where: str, lines: list[int], reason: str, data: DataTable, otherwise: str) -> NoReturn:
    skip = sorted({*data.skip_lines, *lines})
    how = f"skip_lines = {skip}" if len(skip) <= SHOWN else "skip_lines or where"
    raise JobError(f"{where}, line {lines[0]}{reason}. Leave it out with {how} in [data]; if it is one, {otherwise}.")


def _declared(block: Block, data: DataTable) -> set[str]:
    """The labels that mean something to the oracle."""
    observed = block.cells[data.observable].drop_nulls().unique() if data.observable else ()
    return {label.casefold() for each in (*data.categories.values(), observed) for label in each}


def _labelled(rows: Indices, labels: list[str], measured: list[Array], declared: set[str]) -> list[int]:
    """Which of the labelled rows are summaries. Only a total is one by its name alone: SD is also a state."""
    count = len(measured[0])
    words = [label.rstrip(":. ").casefold() for label in labels]
    at_end = (rows == np.arange(len(rows))) | (rows == count - len(rows) + np.arange(len(rows)))
    inside = {word for word, outer in zip(words, at_end, strict=True) if not outer}
    named = {word for word in set(words) - declared if re.fullmatch(TOTALS, word)}
    named |= {word for word in set(words) - declared - inside if re.fullmatch(MEANS, word) and words.count(word) == 1}
    plain = np.ones(count, dtype=bool)
    plain[rows] = False
    overall = [_statistics(values[plain]) for values in measured]
    # A summary follows or precedes its rows, perhaps with other summaries between.
    runs = [slice(a + 1, b) for a, b in zip([-1, *rows], [*rows, count], strict=True) if b > a + 1]
    starts = np.array([run.start for run in runs])
    agrees: dict[str, list[bool]] = {}
    for row, word in zip(rows[:TRIED], words, strict=False):
        after = int(np.searchsorted(starts, row))
        nearby = ([_statistics(values[run]) for values in measured] for run in runs[max(after - 1, 0) : after + 1])
        agreed = any(_agrees([values[row] for values in measured], each, word) for each in (overall, *nearby))
        agrees.setdefault(word, []).append(agreed)
    named |= {word for word, each in agrees.items() if np.mean(each) > 0.5}
    return [index for index, word in enumerate(words) if word in named or (named and at_end[index])]


def _statistics(values: Array) -> dict[str, list[float]]:
    """By the pattern of the labels that name them."""
    values = values[~np.isnan(values)]
    if len(values) < 2:
        return {}
    return {
        TOTALS: [values.sum()],
        MEANS: [values.mean()],
        "count|anzahl|n": [len(values)],
        r"sd|std|st\.? ?dev|stddev|deviation": [values.std(), values.std(ddof=1)],
        "median": [float(np.median(values))],
        "min|minimum": [values.min()],
        "max|maximum": [values.max()],
    }


def _agrees(cells: list[float], statistics: list[dict[str, list[float]]], label: str) -> bool:
    """Whether each number is its column's statistic, to the digits that it has."""
    agreed = []
    for cell, column in zip(cells, statistics, strict=True):
        if not np.isnan(cell):
            decimals = len(np.format_float_positional(cell, trim="-").partition(".")[2])
            slack = min(0.5 * 10.0**-decimals, 0.05 * abs(cell)) + ROUNDING * abs(cell)
            named = (each for words, each in column.items() if re.search(rf"\b({words})\b", label))
            agreed.append(any(abs(value - cell) <= slack for each in named for value in each))
    return bool(agreed) and all(agreed)


def _row_of_sums(columns: Sequence[Array]) -> int | None:
    """The first row that is the sum of all before it in every column, and stands out from them in one."""
    exact, near = np.ones((2, len(columns[0])), dtype=bool)
    exact[:FEWEST_ROWS] = False
    for values in columns:
        gap = np.abs(np.nancumsum(values) - 2 * values)
        exact &= gap < ROUNDING * np.abs(values)
        if not exact.any():
            return None
        near &= gap < 0.01 * np.abs(values)
    exact[1:] &= ~near[:-1]  # in a series that doubles, every row is nearly the sum of those before
    largest: Mask = np.any([abs(each[1:]) > np.fmax.accumulate(abs(each))[:-1] for each in columns], axis=0)
    found = np.flatnonzero(exact[1:] & largest)
    return int(found[0]) + 1 if len(found) else None


def _row_of_means(columns: Sequence[Array], inputs: list[bool]) -> int | None:
    """A row near the end that is the mean of all before it in every column, unless it is a design's centre."""
    for row in range(max(len(columns[0]) - END_ROWS, FEWEST_ROWS), len(columns[0])):
        pairs = []
        for values in columns:
            before = values[:row][~np.isnan(values[:row])]
            if not len(before) or not abs(before.mean() - values[row]) <= ROUNDING * np.ptp(before):
                break
            pairs.append((before, values[row]))
        else:
            central = [abs((each.min() + each.max()) / 2 - value) <= ROUNDING * np.ptp(each) for each, value in pairs]
            factors = [at for at, is_input in enumerate(inputs) if is_input]
            design = factors and all(central[at] and len(np.unique(pairs[at][0])) <= DESIGN_LEVELS for at in factors)
            if not (design or all(central) or all(value in each for each, value in pairs)):
                return row
    return None
