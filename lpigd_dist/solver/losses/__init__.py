"""The losses of a simulator's fit, by their names in a job, and their sums over rows."""

from lpigd_dist.solver.losses import bernoulli, huber, poisson, squared
from lpigd_dist.solver.losses.terms import Loss

LOSSES: dict[str, Loss] = {
    "squared": squared.Squared(),
    "huber": huber.Huber(),
    "poisson": poisson.Poisson(),
    "bernoulli": bernoulli.Bernoulli(),
}
