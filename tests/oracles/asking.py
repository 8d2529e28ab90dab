"""Builds oracles from their tables and asks them single questions."""

import pickle
import shutil
from pathlib import Path

import cloudpickle
import numpy as np

from lpigd_dist.calls import Calls
from lpigd_dist.oracles.protocol import Signature
from lpigd_dist.oracles.spec import OracleSpec, build_oracle


def signature(inputs="x", outputs="y", parameters="a b", along="", kind="simulator", **categories):
    return Signature(kind, *(tuple(names.split()) for names in (inputs, outputs, parameters, along)), categories)


def build(folder=Path(), names=None, **table):
    return build_oracle(OracleSpec(**table), names or signature(), folder)


def calls(x=((2.0,),), theta=(3.0, 5.0), along=None):
    along = along and tuple(np.array(each, dtype=float) for each in along)
    return Calls(np.array(x, dtype=float), np.array([theta], dtype=float), np.zeros(len(x), dtype=np.intp), along)


def ask(oracle, shipped=None, **call):
    """As a worker would: from a pickle."""
    with pickle.loads(cloudpickle.dumps(oracle)).open(shipped) as evaluate:
        return evaluate(calls(**call))


def values(oracle, shipped=None, **call):
    replies = ask(oracle, shipped, **call)
    assert not replies.failures
    return replies.values.tolist()


def failure(oracle, **call):
    replies = ask(oracle, **call)
    assert np.isnan(replies.values).all()
    return replies.failures[0]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        if text.startswith("#!"):
            (folder / name).chmod(0o755)
    return folder


def ship(oracle, destination):
    """Move what the oracle says it needs, without modes, and remove the rest."""
    root, files = oracle.files()
    for file in files:
        (destination / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, destination / file.relative_to(root))
    shutil.rmtree(root)
    return destination
