"""One tank as several real FMUs, against the solution of its equation."""

import contextlib
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from lpigd_dist.backends import open_backend
from lpigd_dist.errors import JobError
from lpigd_dist.workers.protocol import RunSettings
from lpigd_dist.workers.scheduler import Scheduler
from tests.oracles.asking import build, calls, signature, write

fmpy = pytest.importorskip("fmpy")

SLAVE = """
import math
from pythonfmu import Fmi2Causality as Causality, Fmi2Slave, Fmi2Variability as Variability, Real

class Tank(Fmi2Slave):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.level = self.inflow = self.offset = self.reading = 0.0
        self.rate = 1.0
        for name in ("level", "rate", "offset"):
            self.register_variable(Real(name, causality=Causality.parameter, variability=Variability.fixed))
        self.register_variable(Real("inflow", causality=Causality.input))
        self.register_variable(Real("reading", causality=Causality.output))

    def do_step(self, time, size):
        self.level += (self.inflow / self.rate - self.level) * -math.expm1(-self.rate * size)
        self.reading = self.level + self.offset * self.inflow
        return self.level <= 1000
"""
DESCRIPTION = """<fmiModelDescription fmiVersion="2.0" modelName="Tank" guid="tank" numberOfEventIndicators="0">
<ModelExchange modelIdentifier="Tank"/><ModelVariables>
<ScalarVariable name="level" valueReference="0" initial="exact"><Real start="0"/></ScalarVariable>
<ScalarVariable name="der(level)" valueReference="1"><Real derivative="1"/></ScalarVariable>
<ScalarVariable name="inflow" valueReference="2" causality="input"><Real start="0"/></ScalarVariable>
<ScalarVariable name="rate" valueReference="3" causality="parameter" variability="fixed"><Real start="1"/>
</ScalarVariable>
<ScalarVariable name="offset" valueReference="4" causality="parameter" variability="fixed"><Real start="0"/>
</ScalarVariable>
<ScalarVariable name="reading" valueReference="5" causality="output"><Real/></ScalarVariable>
</ModelVariables><ModelStructure><Derivatives><Unknown index="2"/></Derivatives></ModelStructure>
</fmiModelDescription>"""
DRIVEN = signature("level", "reading", "rate offset", "time inflow")
STILL = signature("level inflow", "reading", "rate offset")
RATE, OFFSET = 0.5, 2.0


def make_fmu(folder, kind):
    if kind == "exchange":
        if not shutil.which("cc"):
            pytest.skip("needs a C compiler")
        headers, source = Path(fmpy.__file__).parent / "c-code", Path(__file__).with_name("tank.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-I", headers, source, "-o", folder / "Tank.so"], check=True)
        with zipfile.ZipFile(folder / "Tank.fmu", "w") as archive:
            archive.writestr("modelDescription.xml", DESCRIPTION)
            archive.write(folder / "Tank.so", f"binaries/{fmpy.platform}/Tank{fmpy.sharedLibraryExtension}")
        return folder
    builder, source = "pythonfmu", SLAVE
    if kind == "fmi3":
        builder = "pythonfmu3"
        source = SLAVE.replace("pythonfmu", builder).replace("Fmi2", "Fmi3").replace("Real", "Float64")
    pytest.importorskip(builder)
    options = ["--no-variable-step"] if kind == "fixed-step" else []
    write(folder, {"tank.py": source})
    subprocess.run([sys.executable, "-m", builder, "build", "-f", "tank.py", *options], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}
    return lambda kind: made.get(kind) or made.setdefault(kind, make_fmu(tmp_path_factory.mktemp(kind), kind))


def ask(folder, names, table=(), **call):
    """In a worker, since an FMU's binary can take its process down."""
    oracle = build(folder, names, fmu="Tank.fmu", **dict(table))
    with contextlib.closing(open_backend(oracle, RunSettings(workers=1), None)) as backend:
        return Scheduler(backend, columns=1).run(calls(theta=(RATE, OFFSET), **call))


def exact(level, rows):
    readings = []
    for (time, inflow), (until, _) in zip(rows, [*rows[1:], rows[-1]], strict=True):
        readings.append(level + OFFSET * inflow)
        level = inflow / RATE + (level - inflow / RATE) * np.exp(-RATE * (until - time))
    return readings


@pytest.mark.parametrize("kind", ["fmi2", "fmi3", "exchange"])
def test_a_signal_holds_from_each_row_to_the_next(folders, kind):
    rows = [[100, 1], [100.3, 4], [101, 4], [101, -2], [104.7, 0], [105, 3]]
    flooded = [[0, 1e4], [1, 1e4], [2, 1e4]]
    replies = ask(folders(kind), DRIVEN, x=[[2], [0], [7], [1]], along=[rows, flooded, rows, rows[:1]])
    assert list(replies.failures) == [1]
    assert "The FMU failed" in replies.failures[1].message
    expected = np.array([*exact(2, rows), np.nan, np.nan, np.nan, *exact(7, rows), *exact(1, rows[:1])])
    single = np.r_[0:2, 3:11, 12:16]  # of two rows at one time, the first's signal lasts no time
    np.testing.assert_allclose(replies.values[single, 0], expected[single], atol=1e-5)


@pytest.mark.parametrize("kind", ["fmi2", "fmi3", "exchange", "fixed-step"])
def test_without_a_trajectory_outputs_are_read_at_the_stop_time(folders, kind):
    replies = ask(folders(kind), STILL, {"stop_time": 3}, x=[[2, 5]])
    assert replies.values[0, 0] == pytest.approx(exact(2, [[0, 5], [3, 5]])[1], abs=1e-5)


@pytest.mark.parametrize("kind", ["fmi2", "exchange"])
def test_without_signals_time_starts_where_the_fmu_says(folders, kind):
    replies = ask(folders(kind), signature("level", "reading", "rate offset", "time"), along=[[[4], [1]]])
    np.testing.assert_allclose(replies.values[:, 0], 2 * np.exp(-RATE * np.array([4, 1])), atol=1e-5)


def test_a_fixed_step_fmu_is_never_read_at_the_wrong_time(folders):
    even, uneven = [[0, 1], [1, 1], [3, 1]], [[0, 1], [1, 1], [2.5, 1]]
    replies = ask(folders("fixed-step"), DRIVEN, x=[[2], [2]], along=[even, uneven])
    np.testing.assert_allclose(replies.values[1:3, 0], exact(2, even)[1:])
    assert "miss time 2.5" in replies.failures[1].message


@pytest.mark.parametrize(
    ("names", "table", "words"),
    [
        (signature("levl", "reading", "rate"), {}, "nearest are level"),
        (signature("level", "y", "rate"), {"variables": {"z": "reading"}}, "'z' is not one of the job's names"),
        (signature("level", "y", "a"), {"variables": {"y": "level", "a": "reading"}}, "cannot be set"),
        (signature("level", "reading", "rate", "time offset"), {}, "must be an input"),
        (DRIVEN, {"stop_time": 1}, "stops at its last row"),
        (DRIVEN, {"fmu": "tank.py"}, "is not an FMU"),
        (DRIVEN, {"fmu": "absent.fmu"}, "Cannot read"),
    ],
)
def test_a_mismatch_is_found_before_any_call(folders, names, table, words):
    with pytest.raises(JobError, match=words):
        build(folders("fmi2"), names, **({"fmu": "Tank.fmu"} | table))


def test_the_fmu_and_its_settings_are_in_the_fingerprint(folders):
    tables = [("fmi2", {}), ("fixed-step", {}), ("fmi2", {"step_size": 0.1})]
    assert len({build(folders(kind), STILL, fmu="Tank.fmu", **table).fingerprint() for kind, table in tables}) == 3


def test_a_category_sets_a_string_by_text_and_a_number_by_index(tmp_path):
    pytest.importorskip("pythonfmu")
    source = SLAVE.replace(", Real", ", Real, String").replace("self.offset * self.inflow", "len(self.maker)")
    maker = 'self.maker = ""; self.register_variable(String("maker", causality=Causality.input))'
    write(tmp_path, {"tank.py": source.replace("self.rate = 1.0", f"self.rate = 1.0; {maker}")})
    subprocess.run([sys.executable, "-m", "pythonfmu", "build", "-f", "tank.py"], cwd=tmp_path, check=True)
    names = signature("maker level", "reading", "rate offset", maker=("acme", "zenith"), level=("empty", "full"))
    replies = ask(tmp_path, names, x=[[0, 1], [1, 0]])
    np.testing.assert_allclose(replies.values[:, 0], [len("acme") + np.exp(-RATE), len("zenith")])
