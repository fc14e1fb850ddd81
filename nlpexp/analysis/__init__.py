"""Analysis of finished runs: comparisons, plots, and studies of their models."""
