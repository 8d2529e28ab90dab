import pytest

from lpigd_dist.api import load

JOB = """
[data]
file = "{file}"
{data}

[oracle]
{oracle}

[parameters]
{parameters}

{rest}
"""


@pytest.fixture
def load_job(tmp_path):
    """Load a job that differs from a small one by the given parts. `table` is the data file's text or bytes."""

    def load_job(
        table="x,y\n1,2\n3,4.5\n",
        data='inputs = ["x"]\noutputs = ["y"]',
        keys="",
        file="data.csv",
        oracle='simulate = "model.py:f"',
        parameters="gain = 1",
        rest="",
        **options,
    ):
        if table is not None:
            (tmp_path / file).write_bytes(table.encode() if isinstance(table, str) else table)
        (tmp_path / "model.py").write_text("def f(x, theta):\n    return theta[0] * x[0]\n")
        text = JOB.format(file=file, data=f"{data}\n{keys}", oracle=oracle, parameters=parameters, rest=rest)
        (tmp_path / "job.toml").write_text(text, encoding="utf-8")
        return load(tmp_path / "job.toml", **options)

    return load_job
