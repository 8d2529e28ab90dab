import itertools
import shutil
import subprocess

import pytest

from tests.service.hosting import Host


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("LPIGD_TOKEN", raising=False)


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
    """NAME.pem and NAME.key for a ca, a server and a client that it signed, and a stranger that it did not."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder = tmp_path_factory.mktemp("certificates")
    signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:false"
    server = f"{signed} -addext subjectAltName=DNS:localhost,DNS:oracle.test"
    for name, options in {"ca": "", "stranger": "", "client": signed, "server": server}.items():
        command = (
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 "
            f"-subj /CN={name} -keyout {name}.key -out {name}.pem {options}"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder
