"""Fit a costly simulator to many measurements with few calls.

Every worker imports this package, so each public name is loaded at its first use.
"""

import importlib
from typing import TYPE_CHECKING

from lpigd_dist.errors import JobError, LpigdError, OracleError, WorkerError
from lpigd_dist.imports import importing

if TYPE_CHECKING:
    from lpigd_dist.api import fit, minimize, run
    from lpigd_dist.prediction import Prediction, predict
    from lpigd_dist.report.result import Result
    from lpigd_dist.solver.grid.formula import grid_weights
    from lpigd_dist.uncertainty.comparison import Comparison, compare
    from lpigd_dist.uncertainty.posteriors import Posterior, sample
    from lpigd_dist.uncertainty.profiles import Profile, profile

    __version__: str

__all__ = [
    "Comparison",
    "JobError",
    "LpigdError",
    "OracleError",
    "Posterior",
    "Prediction",
    "Profile",
    "Result",
    "WorkerError",
    "compare",
    "fit",
    "grid_weights",
    "minimize",
    "predict",
    "profile",
    "run",
    "sample",
]

_MODULES = {
    "fit": "api",
    "minimize": "api",
    "run": "api",
    "grid_weights": "solver.grid.formula",
    "Result": "report.result",
    "Prediction": "prediction",
    "predict": "prediction",
    "Comparison": "uncertainty.comparison",
    "compare": "uncertainty.comparison",
    "Posterior": "uncertainty.posteriors",
    "sample": "uncertainty.posteriors",
    "Profile": "uncertainty.profiles",
    "profile": "uncertainty.profiles",
}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for one of these

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("lpigd-dist")
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with importing():
            return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
