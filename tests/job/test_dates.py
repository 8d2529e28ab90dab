from datetime import UTC, date, datetime, time, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

from lpigd_dist import JobError
from lpigd_dist.api import make_job
from tests.job.tables import write_workbook

DAYS = [datetime(2021, 3, 2), datetime(2021, 3, 1), datetime(2021, 9, 14)]
MOMENTS = [datetime(2021, 3, 2, 0, 15), datetime(2021, 3, 1, 12, 45), datetime(2021, 9, 14, 18, 30, 0)]


def hours(moments, since=datetime(2021, 1, 1)):
    return [(moment - since) / timedelta(hours=1) for moment in moments]


@pytest.fixture
def read(load_job):
    def read(cells, **keys):
        table = "x;y\n" + "".join(f"{cell};1\n" for cell in cells)
        return load_job(table, dates={"x": {"unit": "hours"} | keys}).problem.x.ravel().tolist()

    return read


@pytest.mark.parametrize(
    "spelling",
    ["%F", "%Y/%m/%d", "%d.%m.%Y", "%-m/%-d/%y", "%d-%b-%y", "%A, %B %-d, %Y", "%d%b%Y", "%Y%m%d", "%Y年%-m月%-d日"],
)
def test_any_spelling_of_a_date_gives_the_same_numbers(read, spelling):
    assert read([day.strftime(spelling) for day in DAYS], since=date(2021, 1, 1)) == hours(DAYS)


@pytest.mark.parametrize(
    "spelling",
    [
        "%FT%T",
        "%F %T.%fZ",
        "%d/%m/%Y %-H:%M",
        "%-m/%-d/%Y %-I:%M:%S %p",
        "%Y%m%d%H%M",
        "%Y%m%dT%H%M%SZ",
        "%c",
        "%d%b%Y:%T",
    ],
)
def test_any_spelling_of_a_time_gives_the_same_numbers(read, spelling):
    assert read([moment.strftime(spelling) for moment in MOMENTS], since="2021-01-01") == hours(MOMENTS)


@pytest.mark.parametrize(
    ("cells", "keys", "expected"),
    [
        (["2021-03-28T01:30+01:00", "2021-03-28 03:30:00 +0200", "2021-03-27T21:00-05:30"], {}, [0, 1, 2]),
        (["2021-03-01", "2021-03-01 06:00", "1 Mar 2021 24:00"], {}, [0, 6, 24]),
        (["44256", "44256,25"], {"since": "2021-03-01"}, [0, 6]),
        (["2021-02", "2021-03"], {}, [0, 28 * 24]),
        (["February 2021", "Mar 2021", "12/2021"], {"since": "2021-02-01"}, [0, 28 * 24, 303 * 24]),
        (["2021-03-02"], {"format": "%Y-%d-%m", "since": date(2021, 2, 1)}, [48]),
        (["1899-12-30", "1900-01-02"], {}, [0, 72]),
        (["9:30", "08:00:00", "1:15 PM", "32:00"], {}, [1.5, 0, 5.25, 24]),
        (["23:00", "01:00"], {"since": "00:00"}, [23, 1]),
        (["01/01/2021", "02/02/2021"], {}, [0, 32 * 24]),
        (["01/02/2021", "02/02/2021 06:00"], {"format": "%d/%m/%Y"}, [0, 30]),
        (["01/02/2021", "02/02/2021"], {"format": "%m/%d/%Y"}, [0, 31 * 24]),
        (["01/02/2021", "01/03/2021"], {"day_first": False}, [0, 24]),
        (["1614556800", "1614560400"], {"format": "%s", "since": "2021-03-01"}, [0, 1]),
        (["2021030100", "2021030105"], {"format": "%Y%m%d%H"}, [0, 5]),
        (["00:00.0", "56:15.0"], {"format": "%M:%S.%f"}, [0, 0.9375]),
    ],
)
def test_offsets_serials_clocks_and_formats(read, cells, keys, expected):
    assert read(cells, **keys) == expected


@pytest.mark.parametrize(
    ("cells", "keys", "message"),
    [
        (["01/02/2021", "03/02/2021"], {}, 'day or the month.*format = "%d/%m/%Y"'),
        (["21-03-14", "21-03-15"], {}, 'day or the year.*format = "%y-%m-%d"'),
        (["13/02/2021", "02/14/2021"], {}, "day or the month"),
        (["2021-03-01", "2021-02-30"], {}, "line 3, column 'x': '2021-02-30' is no date"),
        (["2021-03-01 10:00Z", "2021-03-01 11:00"], {}, "no offset from UTC"),
        (["2021-03-01 10:00", "11:00"], {}, "has no date"),
        (["2021-03-01 10:00 EST"], {}, "is no date or time.*format"),
        (["23:00", "23:30", "00:00"], {}, "line 4.*the day after"),
        (["2021-11-03", "2021-12-03", "13/03/2021"], {}, "swapped day and month"),
        (["31/12/68", "13/01/69"], {}, "does not say its century"),
        (["2021.5", "2021.7"], {}, "needs no dates"),
        (["10:00"], {"since": "2021-01-01"}, "times without a date"),
        (["2021-03-01"], {"since": "10:00"}, "holds dates"),
        (["2021-03-01"], {"since": "01/02/2021"}, "no clear date"),
    ],
)
def test_what_has_no_one_meaning_is_refused(read, cells, keys, message):
    with pytest.raises(JobError, match=message):
        read(cells, **keys)


@pytest.mark.parametrize("file", ["data.csv", "data.parquet", "data.xlsx"])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (MOMENTS, hours(MOMENTS, MOMENTS[1])),
        ([date(2021, 3, 2), date(2021, 3, 1)], [24, 0]),
        ([time(9, 30), time(8)], [1.5, 0]),
    ],
)
def test_each_format_of_file_names_the_key_and_then_gives_the_same_numbers(load_job, tmp_path, file, cells, expected):
    frame = pl.DataFrame({"x": cells, "y": 1})
    frame.write_csv(tmp_path / "data.csv")
    frame.write_parquet(tmp_path / "data.parquet")
    write_workbook(tmp_path / "data.xlsx", run=[frame.columns, *frame.rows()])
    with pytest.raises(JobError, match=r'dates = { x = "days" }'):
        load_job(None, file=file)
    assert load_job(None, file=file, dates={"x": "hours"}).problem.x.ravel().tolist() == expected


@pytest.mark.parametrize(
    "x",
    [
        MOMENTS,
        np.array(MOMENTS, "datetime64[m]"),
        pd.DatetimeIndex(MOMENTS).tz_localize(UTC).tz_convert("Europe/Berlin"),
        pl.Series(MOMENTS).dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo"),
    ],
)
def test_python_columns_of_dates(x):
    options = {"dates": {"x": {"unit": "hours", "since": datetime(2021, 1, 1)}}}
    assert make_job("simulate", max, x, [1, 2, 3], [1], options).problem.x.ravel().tolist() == hours(MOMENTS)


def test_a_duration_counts_from_zero():
    job = make_job("simulate", max, pd.to_timedelta([30, 90], "min"), [1, 2], [1], {"dates": {"x": "hours"}})
    assert job.problem.x.ravel().tolist() == [0.5, 1.5]


def test_the_origin_is_taken_before_any_row_is_left_out_and_is_stored(load_job):
    table = "x,y\n2021-03-01,0\n2021-03-02,\n2021-03-04,1\nsoon,0\n"
    job = load_job(table, dates={"x": "days"}, where="y IS NULL OR y > 0", missing="drop")
    assert job.problem.x.tolist() == [[3]]
    assert job.columns["dates"] == {"x": {"unit": "days", "since": "2021-03-01T00:00:00"}}
