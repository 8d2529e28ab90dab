"""The paper's uniform grid, as another surrogate."""
