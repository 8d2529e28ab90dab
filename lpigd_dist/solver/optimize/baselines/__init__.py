"""The optimisers of the paper: gradient descent, Nesterov's method and the stochastic baselines."""
