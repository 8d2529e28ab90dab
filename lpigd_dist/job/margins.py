"""Where a table starts and ends: a row of units under its header, and notes under its last row, are not part of it."""

from dataclasses import replace

import numpy as np

from lpigd_dist.errors import JobError
from lpigd_dist.job.block import Block, Mask
from lpigd_dist.job.dates import are_dates
from lpigd_dist.job.header import fold_label
from lpigd_dist.job.schema import DataTable
from lpigd_dist.job.validation import listing

# Digits with no letters but an exponent. It is loose, so that a misspelt number is refused.
VALUE = r"^[^\p{L}]*\d[^\p{L}]*([eEdD][^\p{L}]+)?$"
END_ROWS = 1000  # the rows at each end that are looked at first, which nearly always saves a pass over the rest


def without_margins(block: Block, data: DataTable, where: str) -> Block:
    """Leave out the rows at either end in which none of the job's columns has a value. Refuse other ragged rows."""
    count = len(block.lines)
    top, bottom = _has_value(block, data, 0, END_ROWS), _has_value(block, data, max(count - END_ROWS, 0), END_ROWS)
    if not (top.any() and bottom.any()):
        top = bottom = _has_value(block, data, 0, count)
    if top.any() and not (top[0] and bottom[-1]):
        keep = np.zeros(count, dtype=bool)
        keep[top.argmax() : count - bottom[::-1].argmax()] = True
        lines = block.lines[~keep].tolist()
        warning = f"{where}: left out as units or notes, with no number in the job's columns: line {listing(lines)}."
        block = replace(block.filter(keep), warnings=(*block.warnings, warning))
    if len(ragged := block.lines[block.among(block.ragged)]):
        line = int(ragged[0])
        raise JobError(
            f"{where}, line {line} has {block.ragged[line]} cells where the table has {block.width}. Correct it, "
            f"quote cells that hold {block.separator!r}, or leave it out with skip_lines = [{line}] in [data]."
        )
    return block


def _has_value(block: Block, data: DataTable, start: int, length: int) -> Mask:
    cells = {name: column.slice(start, length).fill_null("") for name, column in block.cells.items()}
    numeric = [cells[name] for name in data.numeric_columns if name in cells]
    found = [column.str.contains(VALUE) for column in numeric]
    found += [are_dates(cells[name], table) for name, table in data.dates.items() if name in cells]
    for name, labels in data.categories.items():
        known = set(map(fold_label, labels))
        found.append(cells[name].is_in([cell for cell in cells[name].unique() if fold_label(cell) in known]))
    has_value = np.any([each.to_numpy() for each in found], axis=0)
    # 3 m beside 4.5 kg is a measurement, unless it stands right under the header, as 1/s beside 1/min would.
    if numeric:
        with_units = np.all([column.str.contains(r"^\s*[-+]?\d").to_numpy() for column in numeric], axis=0)
        has_value |= with_units & (start + np.arange(len(has_value)) > 0)
    return has_value
