"""From values at a few nodes to every row: cells of polynomials that grow where their error matters."""
