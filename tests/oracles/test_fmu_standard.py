"""FMUs in C that hold us to the standard, against the solutions of their equations."""

import functools
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest

from lpigd_dist.errors import JobError
from tests.oracles.asking import ask, build, failure, signature, values

fmpy = pytest.importorskip("fmpy")
pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

EPOCH = 1.7e9
FIXED = 'causality="parameter" variability="fixed"'
REALS = {"x": 'initial="exact"', "v": 'initial="exact"', "dx": "", "dv": ""}
REALS |= dict.fromkeys(["k", "w", "gravity", "kick"], FIXED)
REALS |= {"u": 'causality="input"', "y": 'causality="output"', "guess": 'initial="approx"'}
DESCRIPTION = """<fmiModelDescription fmiVersion="2.0" modelName="m" guid="m" numberOfEventIndicators="1">
<ModelExchange modelIdentifier="m" {flags}/><CoSimulation modelIdentifier="m" {flags}/><ModelVariables>{reals}
<ScalarVariable name="gain" valueReference="0" causality="parameter" variability="fixed"><Integer start="1"/>
</ScalarVariable></ModelVariables>
<ModelStructure><Derivatives><Unknown index="3"/><Unknown index="4"/></Derivatives></ModelStructure>
</fmiModelDescription>"""

# FMI 3 for co-simulation: y = A u, where A is 2 by 3.
MATRIX = """
#include <string.h>
static double V[2][6];
void *fmi3InstantiateCoSimulation() { return V; }
int fmi3SetFloat64(void *c, unsigned *r, size_t n, double *v, size_t count) {
    return count != (*r ? 3 : 6) ? 3 : !memcpy(V[*r], v, 8 * count);
}
int fmi3GetFloat64(void *c, unsigned *r, size_t n, double *v, size_t count) {
    if (count != 2) return 3;
    for (int i = 0; i < 6; i++) v[i / 3] += V[0][i] * V[1][i % 3];
    return 0;
}
"""
MATRIX_DESCRIPTION = """<fmiModelDescription fmiVersion="3.0" modelName="m" instantiationToken="m">
<CoSimulation modelIdentifier="m" canHandleVariableCommunicationStepSize="true"/><ModelVariables>
<Float64 name="A" valueReference="0" causality="parameter" start="1 2 3 4 5 6">
<Dimension start="2"/><Dimension start="3"/></Float64>
<Float64 name="u" valueReference="1" causality="input" start="10"><Dimension start="3"/></Float64>
<Float64 name="y" valueReference="2" causality="output"><Dimension start="2"/></Float64>
</ModelVariables><ModelStructure/></fmiModelDescription>"""

# FMI 3 for model exchange: x' = u - k x.
DECAY = """
static double V[4];
void *fmi3InstantiateModelExchange() { return V[0] = 1, V; }
int fmi3SetFloat64(void *c, unsigned *r, int n, double *v) { return V[*r] = *v, 0; }
int fmi3GetFloat64(void *c, unsigned *r, int n, double *v) { return *v = V[*r], 0; }
int fmi3SetContinuousStates(void *c, double *x) { return V[0] = *x, 0; }
int fmi3GetContinuousStates(void *c, double *x) { return *x = V[0], 0; }
int fmi3GetContinuousStateDerivatives(void *c, double *d) { return *d = V[3] - V[2] * V[0], 0; }
"""
DECAY_DESCRIPTION = """<fmiModelDescription fmiVersion="3.0" modelName="m" instantiationToken="m">
<ModelExchange modelIdentifier="m"/><ModelVariables>
<Float64 name="y" valueReference="0" causality="output" initial="exact" start="1"/>
<Float64 name="dy" valueReference="1" derivative="0"/>
<Float64 name="k" valueReference="2" causality="parameter" start="1"/>
<Float64 name="u" valueReference="3" causality="input" start="0"/>
</ModelVariables><ModelStructure><ContinuousStateDerivative valueReference="1"/></ModelStructure>
</fmiModelDescription>"""


def pack_fmi3(folder, source, description):
    """Any function that the source lacks does nothing."""
    from fmpy.fmi3 import _FMU3

    idle = [name for name in dir(_FMU3) if name.startswith("fmi3") and f"{name}(" not in source]
    pack(folder, source + "".join(f"int {name}() {{ return 0; }}\n" for name in idle), description, fmpy.platform_tuple)


def pack(folder, source, description, platform, *options):
    headers = Path(fmpy.__file__).parent / "c-code"
    command = ["cc", "-shared", "-fPIC", "-I", headers, *options, "-xc", "-", "-o", folder / "m.so"]
    subprocess.run(command, input=source, text=True, check=True)
    with zipfile.ZipFile(folder / "m.fmu", "w") as archive:
        archive.writestr("modelDescription.xml", description)
        archive.write(folder / "m.so", f"binaries/{platform}/m{fmpy.sharedLibraryExtension}")
    return folder


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    @functools.cache
    def folder(flag):
        reals = "".join(
            f'<ScalarVariable name="{name}" valueReference="{i}" {attributes}><Real start="0"/></ScalarVariable>'
            for i, (name, attributes) in enumerate(REALS.items())
        )
        description = DESCRIPTION.format(flags=flag and f'{flag}="true"', reals=reals)
        # Like much C++, the one that allows one instance cannot be unloaded.
        options = ["-DONCE=1", "-Wl,-z,nodelete"] if "Once" in flag else ["-DONCE=0"]
        source = Path(__file__).with_name("strict.c").read_text()
        return pack(tmp_path_factory.mktemp("fmu"), source, description, fmpy.platform, *options)

    def make(parameters="k", along="t", flag="", **table):
        return build(folder(flag), signature("", "y", parameters, along), fmu="m.fmu", **table)

    return make


def trajectory(oracle, theta, *columns):
    return np.ravel(values(oracle, x=[[]], theta=theta, along=[np.column_stack(columns)]))


def test_model_exchange_is_the_default_and_interface_picks_the_other(oracle):
    times = np.arange(4.0)
    np.testing.assert_allclose(trajectory(oracle(), [0.5], times), np.exp(-0.5 * times), atol=1e-6)
    stepped = oracle(interface="co-simulation")
    np.testing.assert_allclose(trajectory(stepped, [0.5], times), 0.5**times)
    assert oracle(interface="model-exchange").fingerprint() == oracle().fingerprint() != stepped.fingerprint()


def test_each_of_many_decades_gets_its_own_value(oracle):
    times = np.logspace(-12, 4, 33)
    np.testing.assert_allclose(trajectory(oracle(), [1000], times), np.exp(-1000 * times), atol=1e-6)


def test_a_long_run_takes_as_many_steps_as_it_needs(oracle):
    assert trajectory(oracle("w"), [1], [1200.0]) == pytest.approx(np.cos(1200), abs=1e-3)


def test_state_events_and_time_events_are_handled(oracle):
    # It lands after 1 s at a speed of 2, and leaves at 1.
    np.testing.assert_allclose(trajectory(oracle("gravity"), [2], [0.5, 1.5]), [0.75, 0.25], atol=1e-6)
    np.testing.assert_allclose(trajectory(oracle("kick"), [0.3], [0.2, 0.3, 1]), [1, 2, 2])


def test_an_error_in_the_derivatives_fails_the_call(oracle):
    assert "The FMU failed" in failure(oracle(), x=[[]], theta=[-1], along=[[[5.0]]]).message


@pytest.mark.parametrize("along", ["t", "t u"])
@pytest.mark.parametrize(
    ("table", "factor"),
    [
        ({}, np.exp(-0.05)),
        ({"interface": "co-simulation"}, 0.95),
        ({"interface": "co-simulation", "flag": "canHandleVariableCommunicationStepSize"}, 0.95),
    ],
)
def test_times_since_1970_start_at_the_first_row(oracle, along, table, factor):
    steps = np.arange(200)
    columns = [EPOCH + steps / 10, 0 * steps][: len(along.split())]
    np.testing.assert_allclose(trajectory(oracle(along=along, **table), [0.5], *columns), factor**steps, atol=2e-6)


def test_no_read_follows_a_set_without_a_step(oracle):
    times, signal = [0, 1, 1, 2, 3], [1, 2, 3, 4, 5]
    fixed = oracle(along="t u", interface="co-simulation")
    assert trajectory(fixed, [0], times, signal).tolist() == [2, 2, 2, 4, 5]
    free = oracle(along="t u", interface="co-simulation", flag="canHandleVariableCommunicationStepSize")
    assert trajectory(free, [0], times, signal).tolist() == [2, 3, 4, 5, 6]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_fmu_that_allows_one_instance_gets_a_process_for_each_call(oracle):
    replies = ask(oracle(flag="canBeInstantiatedOnlyOncePerProcess"), x=[[], []], theta=[1], along=[[[1]], [[2]]])
    np.testing.assert_allclose(replies.values[:, 0], np.exp([-1, -2]), atol=1e-6)


def test_a_variable_that_would_not_keep_its_value_is_refused(oracle):
    with pytest.raises(JobError, match='initial="approx"'):
        oracle("guess")
    assert trajectory(oracle("gain"), [3], [1.0]) == 3
    assert "needs fixed = true" in failure(oracle("gain"), x=[[]], theta=[3.001], along=[[[1]]]).message


def test_elements_of_arrays_count_from_one_along_rows(tmp_path):
    pack_fmi3(tmp_path, MATRIX, MATRIX_DESCRIPTION)
    variables = {"x": "u[3]", "a": "A[1,2]", "b": "A[2, 1]", "p": "y[1]", "q": "y[2]"}
    matrix = build(tmp_path, signature(outputs="p q"), fmu="m.fmu", variables=variables)
    assert values(matrix, x=[[100]], theta=[7, 8]) == [[10 + 70 + 300, 80 + 50 + 600]]
    for wrong in "A", "A[0,1]", "A[3]":
        with pytest.raises(JobError, match=r"from A\[1,1\] to A\[2,3\]"):
            build(tmp_path, signature(outputs="p q"), fmu="m.fmu", variables=variables | {"a": wrong})
    with pytest.raises(JobError, match="does not offer model-exchange"):
        build(tmp_path, signature(outputs="p q"), fmu="m.fmu", variables=variables, interface="model-exchange")


def test_fmi_3_runs_by_model_exchange(tmp_path):
    pack_fmi3(tmp_path, DECAY, DECAY_DESCRIPTION)
    decay = build(tmp_path, signature("", "y", "k", "t u"), fmu="m.fmu")
    expected = [1, np.exp(-1), 2 + (np.exp(-1) - 2) * np.exp(-2)]
    np.testing.assert_allclose(trajectory(decay, [1], [0, 1, 3], [0, 2, 2]), expected, atol=1e-6)
