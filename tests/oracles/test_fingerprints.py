import dataclasses
import functools
import os
import subprocess
import sys
import types

import numpy as np
import pytest

from tests.oracles.asking import build, signature, write

FILES = {
    "model.py": (
        "import importlib, sys\nfrom pathlib import Path\nimport helper\nfrom pack import part\n"
        "sys.path.append(str(Path(__file__).parent / 'lib'))\nimport hidden\n"
        "def simulate(x, theta):\n    import late\n    importlib.import_module('dynamic')\n"
    ),
    "helper.py": "import deep",
    "pack/__init__.py": "",
    "pack/part.py": "from .sibling import A",
    **dict.fromkeys(["deep.py", "late.py", "dynamic.py", "lib/hidden.py", "pack/sibling.py"], "A = 1"),
    "mesh/nodes.dat": "1",
    "solver": "#!/bin/sh",
    "deck.template": "{{a}}",
    "plot.py": "",
    "data.csv": "",
}
PYTHON = {"simulate": "model.py:simulate", "files": ["mesh"]}
COMMAND = {"command": ["./solver", "helper.py"], "templates": {"deck": "deck.template"}, "links": ["mesh"]}
PARTS = [
    *((PYTHON, name) for name in FILES if name not in ("solver", "deck.template", "plot.py", "data.csv")),
    *((COMMAND, name) for name in ("solver", "deck.template", "helper.py", "deep.py", "mesh/nodes.dat")),
]


@pytest.mark.parametrize(("table", "name"), PARTS)
def test_any_changed_part_changes_the_fingerprint(tmp_path, table, name):
    before = build(write(tmp_path, FILES), **table).fingerprint()
    assert build(write(tmp_path, {name: FILES[name] + "\nB = 2"}), **table).fingerprint() != before


@pytest.mark.parametrize("table", [PYTHON, COMMAND])
def test_the_folder_other_files_and_the_timeout_do_not_count(tmp_path, table):
    here = build(write(tmp_path / "here", FILES), **table)
    there = build(write(tmp_path / "far/away", FILES | {"plot.py": "1", "data.csv": "1"}), **table, timeout=5)
    assert here.fingerprint() == there.fingerprint()


@pytest.mark.parametrize("table", [PYTHON, COMMAND])
def test_the_version_and_the_order_of_names_count(tmp_path, table):
    write(tmp_path, FILES)
    oracles = [build(tmp_path, **table), build(tmp_path, **table, version=2)]
    oracles.append(build(tmp_path, signature(parameters="b a"), **table))
    assert len({oracle.fingerprint() for oracle in oracles}) == 3


def test_an_installed_packages_version_counts(tmp_path, monkeypatch):
    from lpigd_dist.oracles import imports

    site = write(tmp_path / "site-packages", {"thermo/__init__.py": ""})
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(imports, "library_folders", imports.library_folders.__wrapped__)
    job = write(tmp_path / "job", {"model.py": "import thermo"})
    seen = set()
    for version in ("1.0", "1.1"):
        write(site, {"thermo-1.dist-info/METADATA": f"Name: thermo\nVersion: {version}\n"})
        oracle = build(job, simulate="model.py:simulate")
        seen.add(oracle.fingerprint())
    assert len(seen) == 2
    assert oracle.files()[1] == (job / "model.py",)


@dataclasses.dataclass
class Settings:
    gain: float

    def simulate(self, x, theta):
        return self.gain


def closure(value):
    return lambda x, theta: value


@pytest.mark.parametrize(
    "make",
    [
        closure,
        lambda v: closure(np.where(np.arange(5000) == 2500, v, 0.0)),
        lambda v: closure(np.array(v)),
        lambda v: closure({"deep": [{v}]}),
        lambda v: closure(closure(v)),
        lambda v: closure(np.vectorize(closure(v))),
        lambda v: closure(np.poly1d([v, 1])),
        lambda v: closure([np.sin, np.cos][v - 1]),
        lambda v: lambda x, theta, gain=v: gain,
        lambda v: functools.partial(closure, v),
        lambda v: Settings(v).simulate,
        lambda v: eval(f"lambda x, theta: x[0] * {v}"),
        lambda v: eval("lambda x, theta: [GAIN for _ in x]", {"GAIN": v}),
    ],
)
def test_a_callables_values_count(make):
    first, again, other = (build(simulate=make(value)).fingerprint() for value in (1, 1, 2))
    assert first == again != other


SCRIPT = """
import dataclasses, enum, functools, logging, threading
import numpy as np, pandas as pd, scipy.interpolate
from lpigd_dist.oracles.protocol import Signature
from lpigd_dist.oracles.python import python_oracle
class Mode(enum.Enum):
    FAST = 1
@dataclasses.dataclass
class Settings:
    gain: float = 2.0
NAMES, LOCK, LOG = {"a", "b", "c", "d"}, threading.Lock(), logging.getLogger("model")
TABLE, CURVE = pd.DataFrame({"a": [1.0], "b": ["x"]}), scipy.interpolate.CubicSpline([0, 1, 2], [0, 1, 4])
@functools.cache
def mesh():
    return mesh, NAMES, LOCK, LOG, TABLE, CURVE, Mode.FAST, Settings(), "a" in {"a", "b", "c"}
print(python_oracle(lambda x, theta: mesh(), Signature("simulator", (), (), ())).fingerprint())
"""


@pytest.mark.slow
def test_a_scripts_fingerprint_is_the_same_in_another_process_and_folder(tmp_path):
    def run(seed, text):
        script = write(tmp_path / seed, {"script.py": text}) / "script.py"
        return subprocess.check_output([sys.executable, script], env=os.environ | {"PYTHONHASHSEED": seed})

    assert run("1", SCRIPT) == run("2", f"tolerance = 0.01\n{SCRIPT}") != run("3", SCRIPT.replace("1, 4]", "1, 5]"))


def test_a_value_set_on_an_imported_module_counts(tmp_path):
    model = types.ModuleType("model")
    model.__file__ = str(write(tmp_path, {"model.py": "def simulate(): return GAIN"}) / "model.py")
    exec((tmp_path / "model.py").read_text(), vars(model))
    seen = set()
    for model.GAIN in (1, 2):
        seen.add(build(simulate=lambda x, theta: model.simulate()).fingerprint())
    assert len(seen) == 2


def test_values_too_deep_to_read_never_count_as_unchanged():
    function = closure(functools.reduce(lambda inner, _: [inner], range(5000), []))
    assert build(simulate=function).fingerprint() != build(simulate=function).fingerprint()


def test_a_fits_own_output_is_no_part_of_the_model(tmp_path):
    table = PYTHON | {"files": ["*"]}
    before = build(write(tmp_path, FILES), **table).fingerprint()
    assert build(write(tmp_path, {"lpigd-out/job/result.json": "{}"}), **table).fingerprint() == before
