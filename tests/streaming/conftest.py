import pytest

from lpigd_dist.streaming import parquet, survey, table


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """A table of some ten thousand rows is then streamed as one of millions is."""
    for module, name, value in (
        (table, "FEWEST_ROWS", 5000),
        (table, "SHARD_ROWS", 8192),
        (parquet, "FEWEST_ROWS", 5000),
        (survey, "RANDOM_ROWS", 2000),
        (survey, "FAMILY_SITES", 700),
        (survey, "LEVEL_SITES", 200),
        (survey, "OUTPUT_ROWS", 100),
        (survey, "FAR_ROWS", 30),
    ):
        monkeypatch.setattr(module, name, value)
