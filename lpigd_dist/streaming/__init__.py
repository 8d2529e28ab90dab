"""The default method on more rows than it can hold as sites: nodes among a sample, and sums over shards."""
