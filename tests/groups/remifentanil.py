"""A population fit of three compartments to all rows, by Laplace's method. Nothing here uses our solver."""

import numpy as np
from scipy.optimize import minimize

RANDOM = 6  # The volumes and clearances come first, and are searched in logarithms.


def log_concentrations(x, codes, thetas):
    """The closed form, with one line of `thetas` for each code. A subject's age and mass are constant."""
    time, rate, duration, age, mass = x.T
    volumes, (own, fast, slow) = thetas[:, :3], thetas[:, 3:6].T
    flows = np.array([[own + fast + slow, -fast, -slow], [-fast, fast, 0 * own], [-slow, 0 * own, slow]]).T
    rates, modes = np.linalg.eigh(flows / np.sqrt(volumes[:, :, None] * volumes[:, None, :]))
    rates = rates[codes] * np.exp(thetas[codes, 6] * (age - 40))[:, None]
    infused = np.minimum(time, duration)[:, None]
    amounts = -np.expm1(-rates * infused) / rates * np.exp(-rates * (time[:, None] - infused))
    volume = volumes[codes, 0] * (mass / 55) ** thetas[codes, 7]
    return np.log(np.maximum(rate * np.sum(modes[codes, 0] ** 2 * amounts, axis=1) / volume, 1e-6))


class Population:
    """A point has the typical logarithms, the two shared parameters, the spreads and the noise's logarithm."""

    def __init__(self, x, y, codes, low, high):
        self.x, self.y, self.codes, self.low, self.high = x, y, codes, np.log(low), np.log(high)
        self.member, self.modes = np.eye(codes.max() + 1)[codes].T, None

    def fit(self, start):
        """The best point, and the log-likelihood there."""
        point = np.r_[np.log(start[:RANDOM]), start[RANDOM:], np.full(RANDOM, 0.3), np.log(0.15)]
        unit = np.r_[0.05, 0.05, 0.15, 0.02, 0.05, 0.1, 0.001, 0.1, 0.03, 0.03, 0.1, 0.02, 0.04, 0.1, 0.02]
        self.modes = np.tile(point[:RANDOM], (len(self.member), 1))
        # Some steps in the manner of EM come near, from where differences of the likelihood are reliable.
        for _ in range(25):
            self(point)
            variances = self.modes.var(axis=0) + np.einsum("gii->i", self.covariances) / len(self.modes)
            point[:RANDOM], point[RANDOM + 2 : -1] = self.modes.mean(axis=0), np.sqrt(variances)
            point[-1] += np.log(self.squares / len(self.y)) / 2
        options = {"eps": 0.01, "gtol": 0.02, "maxiter": 40}
        end = minimize(lambda u: self(point + unit * u), 0 * point, method="BFGS", options=options)
        return point + unit * end.x, -self(point + unit * end.x)

    def __call__(self, point):
        """Minus the marginal log-likelihood. It leaves each subject's logarithms in `modes`."""
        typical, shared, spreads, (log_noise,) = np.split(point, [RANDOM, RANDOM + 2, -1])

        def residuals(modes):
            thetas = np.column_stack([np.exp(modes), np.tile(shared, (len(modes), 1))])
            return (log_concentrations(self.x, self.codes, thetas) - self.y) / np.exp(log_noise)

        def losses(modes):
            return (self.member @ residuals(modes) ** 2 + np.sum(((modes - typical) / spreads) ** 2, axis=1)) / 2

        modes = self.modes
        for _ in range(40):
            here, before = residuals(modes), losses(modes)
            jacobian = np.transpose([residuals(modes + step) - here for step in 1e-7 * np.eye(RANDOM)]) / 1e-7
            information = np.tensordot(self.member, jacobian[:, :, None] * jacobian[:, None, :], 1)
            gradient = self.member @ (jacobian * here[:, None]) + (modes - typical) / spreads**2
            free = ~(((modes <= self.low) & (gradient > 0)) | ((modes >= self.high) & (gradient < 0)))
            hessian = information * free[:, :, None] * free[:, None, :] + np.diag(spreads**-2)
            step = -np.linalg.solve(hessian, (gradient * free)[..., None])[..., 0]
            if -np.sum(step * gradient) < 1e-7:
                break
            for _ in range(6):
                trial = np.clip(modes + step, self.low, self.high)
                if not (worse := losses(trial) > before + 0.3 * np.sum((trial - modes) * gradient, 1) + 1e-10).any():
                    break
                step[worse] *= 0.5
            modes = np.where(worse[:, None], modes, trial)
        self.modes, self.covariances = modes, np.linalg.inv(information + np.diag(spreads**-2))
        self.squares = here @ here + np.sum(self.covariances * information)
        occam = np.linalg.slogdet(np.eye(RANDOM) + information * np.outer(spreads, spreads))[1].sum() / 2
        return before.sum() + occam + len(self.y) * (log_noise + np.log(2 * np.pi) / 2)
