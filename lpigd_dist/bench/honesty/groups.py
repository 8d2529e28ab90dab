"""A random problem with parameters for each group, and its judge. Nothing here uses our solver."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize

from lpigd_dist.bench.calls.case import Case, Counter
from lpigd_dist.bench.honesty.choices import Choices
from lpigd_dist.bench.honesty.deviance import ExactDeviance
from lpigd_dist.bench.honesty.draw import RandomProblem, in_units
from lpigd_dist.bench.honesty.experiment import Readings, design, take_readings
from lpigd_dist.bench.honesty.imperfections import imperfect
from lpigd_dist.bench.honesty.judge import Judgement, judge
from lpigd_dist.bench.honesty.settings import choose_units
from lpigd_dist.calls import Array, Calls, Failure, Indices, Replies
from lpigd_dist.solver.problem import Grouping, Method, Solution

# One group may be this many tolerances away.
WORST_GROUP = 5
# The judge treats every value as a parameter of its own, which limits what it can afford.
FEWEST_ROWS, MOST_ROWS, MOST_GROUPS = 40, 2500, 100
# The judge gives each row its own theta, which these models cannot take.
UNSUITED = "changing_spectrum", "layered_ground", "catchment", "disease_risk"


@dataclass(frozen=True)
class GroupedProblem:
    case: Case  # what the solver gets
    flat: RandomProblem  # what SciPy and the judge get: the same, with each group's value as a parameter
    index: Indices  # (groups, p), into the flat problem's theta
    codes: Indices  # (n,)

    @property
    def sparsity(self) -> Array:
        """Which of the flat problem's residuals depend on which of its parameters."""
        problem = self.flat.case.problem
        assert problem.y is not None
        rows, eye = np.nonzero(np.isfinite(problem.y))[0], np.eye(len(problem.parameters))
        return np.vstack(
            [eye[self.index].sum(axis=1)[self.codes[rows]], eye[[bool(e.prior) for e in problem.parameters]]]
        )


class RowwiseCounter(Counter):
    """It answers a round in one pass, with a theta for each row. A pass for each group would take most of the time."""

    @np.errstate(all="ignore")
    def answer(self, calls: Calls) -> Replies:
        self.calls, self.rounds = self.calls + len(calls), self.rounds + 1
        owners = np.repeat(np.arange(len(calls)), np.diff(calls.offsets))
        lines = calls.x[owners] if calls.along is None else np.hstack([np.vstack(calls.along), calls.x[owners]])
        values = self.case.oracle(lines, calls.thetas[calls.theta_index[owners]]).reshape(len(lines), -1)
        failed = np.unique(owners[~np.isfinite(values).all(axis=1)])
        values[np.isin(owners, failed)] = np.nan
        return Replies(values, failures=dict.fromkeys(failed.tolist(), Failure("invalid", "a value is not finite")))


def draw_groups(number: int) -> GroupedProblem:
    choices = Choices(rng := np.random.default_rng([number, 1]))
    with np.errstate(all="ignore"):
        planned, codes = _plan(choices)
        p, groups = len(planned.truth), codes.max() + 1
        own = np.isin(np.arange(p), rng.permutation(p)[: rng.integers(1, min(p, 3) + 1)])
        random = planned.loss != "huber" and groups >= 8 and choices.chance(0.5, "random")
        choices.words.append(f"{groups} groups with their own {' '.join(f't{j + 1}' for j in np.flatnonzero(own))}")
        spreads = own * planned.sizes * 10 ** rng.uniform(-2.3, -0.8, p)
        departures = spreads * rng.normal(size=(groups, p))
        experiment = take_readings(choices, planned, departures[codes].T)
        units = choose_units(choices, experiment)
        exact = replace(in_units(choices, experiment, units), method=Method(loss=experiment.loss, seed=number))
        case = imperfect(choices, exact, experiment, units)
    counts = np.where(own, groups, 1)
    index, owner = np.cumsum(counts) - counts + np.outer(np.arange(groups), own), np.repeat(np.arange(p), counts)
    truth = np.zeros(len(owner))
    truth[index] = units.theta.to_user(experiment.truth + departures)
    flat = replace(exact.problem, parameters=tuple(exact.problem.parameters[j] for j in owner))

    def flattened(of: Case) -> Case:
        return replace(exact, problem=flat, oracle=lambda x, t: of.oracle(x, t[index[codes]]), near_optimum=truth)

    sizes = np.where([each.log for each in exact.problem.parameters], 1.0, units.theta.factor * experiment.sizes)
    served, judged = flattened(case), flattened(exact)
    parameters = tuple(
        replace(each, per="group", random=random) if is_own else each
        for each, is_own in zip(case.problem.parameters, own, strict=True)
    )
    grouping = Grouping("group", tuple(map(str, range(groups))), codes)
    case = replace(case, problem=replace(case.problem, parameters=parameters, groupings=(grouping,)))
    description = ", ".join(choices.words)
    return GroupedProblem(case, RandomProblem(number, description, served, judged, sizes[owner], False), index, codes)


def _plan(choices: Choices) -> tuple[Readings, Indices]:
    """A design that suits groups, and each row's group."""
    while True:
        choices.words.clear()
        planned = design(choices)
        n = len(planned.x)
        if planned.form == "gradient" or planned.family.name in UNSUITED or not FEWEST_ROWS <= n <= MOST_ROWS:
            continue
        # Fewer outcomes of 0 or 1 in a group are often separable.
        most = min(n // (50 if planned.loss == "bernoulli" else 10), MOST_GROUPS)
        groups = round(choices.decades(max(most / 5, 2), max(most, 2)))
        unit = (
            np.arange(n)
            if planned.form == "rows"
            else np.unique(planned.x[:, 1:], axis=0, return_inverse=True)[1].ravel()
        )
        if unit.max() >= 1:
            return planned, choices.rng.permutation(unit.max() + 1)[unit] % groups


@np.errstate(all="ignore")
def judge_groups(problem: GroupedProblem, found: Solution) -> Judgement:
    """The error is the largest of three: what the groups share, their root mean square, and their worst."""
    theta = np.tile(found.theta, (len(problem.index), 1))
    own = np.array([each.per is not None for each in problem.case.problem.parameters])
    theta[:, own] = np.transpose([each.values for each in found.per])
    flat = np.zeros(problem.index.max() + 1)
    flat[problem.index] = theta
    if found.per[0].spread is not None:
        return _Marginal(problem, own).judge(found, flat)
    case, deviance, scales = problem.flat.exact, ExactDeviance(problem.flat.exact), None
    answer, readings = case.searched(flat), len(np.nonzero(np.isfinite(case.problem.y))[0])  # type: ignore[arg-type]
    if case.method.loss == "huber":
        scales = deviance.estimated_scales(answer) * np.sqrt(readings / (readings - len(flat)))
    verdict = judge(problem.flat, flat, scales)
    best = case.searched(verdict.theta)
    deviance.scales = deviance.estimated_scales(best) if scales is None else scales
    change = deviance.residuals(answer) - deviance.residuals(best)
    group = problem.sparsity[:, problem.index[:, own]].any(axis=2)
    # The shared parameters' part is what is left once each group has made up for them as well as it can.
    held = ExactDeviance(case)
    held.scales, shared = deviance.scales, np.isin(np.arange(len(flat)), problem.index[0, ~own])
    steps = 1e-6 * problem.flat.sizes
    columns = [(held.residuals(best + step) - held.residuals(best - step)) for step in np.diag(steps)[~shared]]
    columns = np.nan_to_num(np.transpose(columns) / np.linalg.norm(columns, axis=1))
    outer = np.linalg.norm(change - columns @ np.linalg.lstsq(columns, change)[0])
    return replace(verdict, error=min(_total(outer, np.sqrt(change**2 @ group)), verdict.error))


def _total(outer: float | np.floating, groups: Array) -> float:
    return float(max(outer, np.sqrt(np.mean(groups**2)), groups.max() / WORST_GROUP))


class _Marginal:
    """Laplace's approximation, written out, and minimised by differences of its values."""

    def __init__(self, problem: GroupedProblem, own: np.ndarray) -> None:
        self.problem, self.own, self.case, self.index = problem, own, problem.flat.exact, problem.index
        bare = tuple(replace(each, prior=None) for each in self.case.problem.parameters)
        self.deviance = ExactDeviance(replace(self.case, problem=replace(self.case.problem, parameters=bare)))
        assert self.case.problem.y is not None
        rows, outputs = np.nonzero(np.isfinite(self.case.problem.y))
        self.member = np.eye(len(self.index))[problem.codes[rows]].T
        self.counts = np.bincount(outputs * (self.case.problem.sigma is None))
        self.has_scale = self.case.method.loss == "squared" and not self.case.problem.absolute_sigma
        self.sizes = problem.flat.sizes[self.index[0]]

    def judge(self, found: Solution, flat: Array) -> Judgement:
        case, p, r = self.problem.case, len(self.own), int(self.own.sum())
        self.z = self.case.searched(flat)
        answer, typical = self.z.copy(), case.searched(found.theta)
        errors = found.stderr / np.where([each.log for each in case.problem.parameters], found.theta, 1.0)
        errors = np.where(errors > 0, np.minimum(errors, self.sizes), self.sizes / 1000)
        spreads = np.array([each.spread for each in found.per], float)
        start, unit = np.r_[typical, spreads], np.r_[errors, np.maximum(errors[self.own] / 3, spreads / 10)]
        if self.has_scale:
            start = np.r_[start, np.log(self.deviance.estimated_scales(self.z))]
            unit = np.r_[unit, 1 / np.sqrt(self.counts)]
        whiten = np.diag(unit)
        known = np.flatnonzero(found.stderr > 0)
        if found.covariance is not None and np.isinf(np.array(case.bounds)).all() and len(known) == p:
            correlation = found.covariance / np.outer(found.stderr, found.stderr)
            whiten[:p, :p] = errors[:, None] * np.linalg.cholesky(correlation + 1e-12 * np.eye(p))
        low, high = (
            np.r_[side, np.full(len(start) - p, sign * np.inf)] for side, sign in zip(case.bounds, (-1, 1), strict=True)
        )
        limits = np.transpose([(low - start) / unit, (high - start) / unit])

        def lowest(first: int, at: Array) -> tuple[float, Array]:
            """Over the entries from the `first` on."""

            def value(tail: Array) -> float:
                return self(start + whiten @ np.r_[at[:first], tail], p, r)

            if first == len(at):
                return value(at[first:]), at
            options = {"finite_diff_rel_step": None, "eps": 1e-3, "gtol": 2e-3, "ftol": 0.0, "maxiter": 25}
            end = minimize(value, at[first:], method="L-BFGS-B", bounds=limits[first:], options=options)
            return value(end.x), np.r_[at[:first], end.x]

        # A result does not hold the noise's scale, so the answer is given its best one.
        here, at = lowest(p + r, np.zeros(len(start)))
        move = (answer - self.z)[self.index[:, self.own]]
        groups = np.sqrt(np.einsum("gi,gij,gj->g", move, self.information, move))
        there, at = lowest(0, at)
        theta = case.natural((start + whiten @ at)[:p])
        return Judgement(_total(np.sqrt(2 * max(here - there, 0.0)), groups), theta, False, False)

    def __call__(self, point: Array, p: int, r: int) -> float:
        """Minus the logarithm of the marginal likelihood times the priors. It leaves the groups' modes in `z`."""
        typical, spreads, logs = np.split(point, [p, p + r])
        spreads = np.hypot(spreads, 1e-7 * self.sizes[self.own])
        places, z = self.index[:, self.own], self.z.copy()
        z[self.index[0, ~self.own]] = typical[~self.own]
        self.deviance.scales = np.exp(logs) if self.has_scale else self.deviance.scales
        (low, high), centre = (side[places] for side in self.case.bounds), typical[self.own]

        def losses(at: Array) -> Array:
            squares = self.member @ np.nan_to_num(self.deviance.residuals(at) ** 2, nan=1e100, posinf=1e100)
            return (squares + np.sum(((at[places] - centre) / spreads) ** 2, axis=1)) / 2

        for _ in range(60):
            residuals, (slopes, fisher) = self.deviance.residuals(z), self._jacobians(z)
            self.information = np.tensordot(self.member, fisher[:, :, None] * fisher[:, None, :], 1)
            gradient = self.member @ (slopes * residuals[:, None]) + (z[places] - centre) / spreads**2
            free = ~(((z[places] <= low) & (gradient > 0)) | ((z[places] >= high) & (gradient < 0)))
            hessian = self.information * free[:, :, None] * free[:, None, :] + np.diag(spreads**-2)
            step = -np.linalg.solve(hessian, (gradient * free)[..., None])[..., 0]
            if not np.sum(-step * gradient) > 1e-11:
                break
            before, trial = losses(z), z.copy()
            for _ in range(8):
                trial[places] = np.clip(z[places] + step, low, high)
                if not (worse := losses(trial) > before + 1e-9).any():
                    break
                step[worse] /= 4
            z[places[~worse]] = trial[places[~worse]]
        occam = np.linalg.slogdet(np.eye(r) + self.information * np.outer(spreads, spreads))[1].sum() / 2
        total = losses(z).sum() + occam + (self.counts @ logs if self.has_scale else 0.0)
        for each, value in zip(self.problem.case.problem.parameters, typical, strict=True):
            if each.prior:
                total += ((value - (np.log(each.prior.mean) if each.log else each.prior.mean)) / each.prior.sd) ** 2 / 2
        if np.isfinite(total) and total < 1e90:
            self.z = z
            return float(total)
        return 1e90

    def _jacobians(self, z: Array) -> tuple[Array, Array]:
        """Of the residuals, and of the outputs over their standard deviation, in the groups' own values."""
        case, slopes, fisher = self.case, [], []
        measured = np.isfinite(case.problem.y)  # type: ignore[arg-type]
        for j in np.flatnonzero(self.own):
            step = 1e-5 * self.sizes[j] * np.isin(np.arange(len(z)), self.index[:, j])
            width = ((z + step) - (z - step))[self.index[:, j]] @ self.member
            slopes.append((self.deviance.residuals(z + step) - self.deviance.residuals(z - step)) / width)
            if case.method.loss != "squared":
                above, below = (case.oracle(case.lines, case.natural(at))[measured] for at in (z + step, z - step))
                mean = (above + below) / 2
                variance = mean if case.method.loss == "poisson" else mean * (1 - mean)
                fisher.append((above - below) / width / np.sqrt(variance + 1e-300))
        return np.nan_to_num(np.transpose(slopes)), np.nan_to_num(np.transpose(fisher or slopes))
