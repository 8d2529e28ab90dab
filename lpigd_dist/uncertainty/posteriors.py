"""`sample`: draws from the posterior."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from lpigd_dist.api import Location
from lpigd_dist.calls import Array
from lpigd_dist.errors import JobError
from lpigd_dist.files import replacing
from lpigd_dist.report.result import Result, number
from lpigd_dist.uncertainty import figures
from lpigd_dist.uncertainty.fitted import Fitted
from lpigd_dist.uncertainty.outcome import AnalysisOutcome, is_converged, to_width, widened

FILE, DRAWS_FILE = "posterior.json", "posterior.parquet"
LEAST_DRAWS, MOST_DRAWS = 100, 1_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Posterior(AnalysisOutcome):
    medians: dict[str, float]
    effective_size: dict[str, float | None]  # of `draws`: the less of the bulk's and the tails'
    r_hat: dict[str, float | None]
    draws: Array  # (draws, parameters), in natural units and the result's order, fixed parameters included

    def to_arviz(self) -> Any:
        """An `xarray.DataTree` with the free parameters' draws as its posterior, which is what ArviZ takes."""
        from lpigd_dist.solver.uncertainty.posterior import in_chains

        try:
            import xarray
        except ImportError:
            raise JobError(
                'to_arviz needs xarray, which comes with ArviZ. Run: pip install "lpigd-dist[arviz]"'
            ) from None
        columns = dict(zip(self.result.parameters, in_chains(self.draws).T, strict=True))
        chains, draws = next(iter(columns.values())).shape
        variables = {name: (("chain", "draw"), columns[name]) for name in self.medians}
        posterior = xarray.Dataset(variables, {"chain": np.arange(chains), "draw": np.arange(draws)})
        return xarray.DataTree.from_dict({"posterior": posterior})

    def __repr__(self) -> str:
        table = [("parameter", "median", "2.5%", "97.5%", "effective", "R-hat")]
        for name, ends in self.intervals.items():
            median, low, high = to_width([self.medians[name], *ends], ends)
            table.append(
                (name, median, low, high, f"{self.effective_size[name] or 0:,.0f}", f"{self.r_hat[name] or np.nan:.3f}")
            )
        return self._text(table)


def sample(
    result: Result | Location, draws: int = 4000, *, robust: bool = True, progress: bool = False, **options: Any
) -> Posterior:
    """Draws from the posterior of a simulator's fit: its likelihood times its priors.

    result: a `Result` of this process, or the output folder of a job file's fit.
    draws: how many to give. `converged` needs half as many effective ones.
    robust: widen the posterior where the robust errors lead. False gives the plain likelihood's.
    options: keys of [run], `max_calls` and `seed`.
    """
    from lpigd_dist.solver.uncertainty.design import Design
    from lpigd_dist.solver.uncertainty.posterior import PosteriorSearch

    if not (isinstance(draws, int | np.integer) and LEAST_DRAWS <= draws <= MOST_DRAWS):
        raise JobError(f"draws is {draws!r}. Give a whole number from {LEAST_DRAWS} to {MOST_DRAWS:,}.")
    fitted = Fitted.open(result, "posterior", options)
    model, notes = widened(fitted.model, robust)
    design = Design(fitted.problem, fitted.job.method, model, fitted.result.node_inputs, integrates_noise=True)
    search, space = PosteriorSearch(design, int(draws)), design.space
    cost = fitted.run("sampling", search.run, progress)
    found = search.outcome()
    names = space.names if len(found.z) else ()
    quantiles = np.array([space.theta(z)[space.moving] for z in found.quantiles]).T.tolist()
    status, message = cost.stop or (found.status, found.message)
    made = Posterior(
        status,  # type: ignore[arg-type]
        message,
        {name: [low, high] for name, (low, _, high) in zip(names, quantiles, strict=False)},
        number(found.error),
        dict(zip(names, model.widening.tolist(), strict=False)),
        [*fitted.warnings, *cost.warnings, *notes],
        cost.oracle_calls,
        cost.replayed_calls,
        cost.rounds,
        {name: median for name, (_, median, _) in zip(names, quantiles, strict=False)},
        dict(zip(names, map(number, found.effective), strict=False)),
        dict(zip(names, map(number, found.r_hat), strict=False)),
        np.reshape([space.theta(z) for z in found.z], (-1, len(fitted.result.parameters))),
        result=fitted.result,
    )
    if fitted.result.folder and made._may_replace(FILE):
        # The summary vouches for the draws, so it is away while they change.
        (fitted.result.folder / FILE).unlink(missing_ok=True)
        with replacing(fitted.result.folder / DRAWS_FILE) as file:
            pl.DataFrame(made.draws, schema=list(fitted.result.parameters), orient="row").write_parquet(file)
        made._store(FILE)
        figures.show_corner(made, model.logged)
    return made


def draws_for(result: Result, posterior: Any) -> tuple[Array | None, list[str]]:
    """The (draws, parameters) that `predict` was given, or else those of the fit's folder; and what to warn of."""
    names, warnings = list(result.parameters), []
    if posterior is None and result.folder and is_converged(result, FILE):
        posterior = result.folder / DRAWS_FILE
    if posterior is None or posterior is False:
        return None, []
    if isinstance(posterior, Posterior):
        if posterior.result.parameters != result.parameters:
            raise JobError("The posterior is that of another fit. Give the result that it was sampled from.")
        warnings = [f"The posterior did not converge: its status is {posterior.status}."] * (
            posterior.status != "converged"
        )
        posterior = posterior.draws
    try:
        draws = (
            pl.read_parquet(posterior, columns=names).to_numpy()
            if isinstance(posterior, str | Path)
            else np.array(posterior, float)
        )
    except (OSError, TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise JobError(f"Cannot read the posterior's draws: {error}") from None
    if draws.ndim != 2 or draws.shape[1] != len(names) or len(draws) < LEAST_DRAWS or not np.isfinite(draws).all():
        raise JobError(
            f"The draws have shape {draws.shape}. Give {LEAST_DRAWS} or more lines of {len(names)} finite parameters."
        )
    return draws, warnings
