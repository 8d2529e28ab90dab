import itertools
import os
import shutil

import pytest

from tests.service.hosting import Host, make_certificates


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("LPIGD_TOKEN", raising=False)
    monkeypatch.delenv("LPIGD_PROXY", raising=False)


@pytest.fixture(autouse=True)
def private_files(monkeypatch, tmp_path):
    """Tokens files are the user's alone whatever the umask was, and quotas are not counted in the real home."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


@pytest.fixture
def host(tmp_path):
    """Makes hosts, and kills their servers after the test."""
    made, numbers = [], itertools.count()

    def make(**files):
        made.append(Host(tmp_path / f"host{next(numbers)}", **files))
        return made[-1]

    yield make
    for each in made:
        each.kill()


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """One server of the standard job, with two workers, for tests that leave it as they found it."""
    shared = Host(tmp_path_factory.mktemp("shared") / "host").start(workers=2, env={"LPIGD_TOKEN": ""})
    yield shared
    shared.kill()


@pytest.fixture(scope="package")
def certificates(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    return make_certificates(tmp_path_factory.mktemp("certificates"))
