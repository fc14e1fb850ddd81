"""From a config to a run directory. The only package that imports Hydra."""
