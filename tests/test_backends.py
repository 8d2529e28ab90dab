import pkgutil

import pytest

from lpigd_dist.backends import BACKENDS, open_backend
from lpigd_dist.errors import JobError
from lpigd_dist.workers.protocol import Backend, RunSettings


@pytest.mark.parametrize(
    ("on", "message"),
    [
        (("dask",), "cannot run on 'dask'. Use one of: local, inline, ray, ray://HOST:PORT"),
        (("http://127.0.0.1:1",), "grpc://HOST:PORT"),
        (("local", "inline"), "one place to run, or several gRPC servers"),
        ((), "one place to run"),
    ],
)
def test_a_wrong_place_is_refused_with_the_right_ones(on, message):
    with pytest.raises(JobError, match=message):
        open_backend(None, RunSettings(on=on))


@pytest.mark.parametrize("form", BACKENDS)
def test_each_backend_in_the_table_has_the_protocols_methods(form):
    backend = pkgutil.resolve_name(BACKENDS[form])
    assert all(callable(getattr(backend, name)) for name in vars(Backend) if name[0] != "_" and name != "shards")
