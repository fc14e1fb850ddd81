"""What a second worker gains in `nlpexp search`. No trial is pruned, so both do equal work."""

import sys
import tempfile
from pathlib import Path

from timing import time_command

SEARCH = [sys.executable, "-m", "nlpexp", "search", "--trials=8", "model=lstm_lm", "device=cpu"]
OVERRIDES = ["model.dim=64", "trainer.max_steps=300", "optimizer.lr=tag(log,interval(0.001,0.01))"]
VARIANTS = {
    "one trial at a time": [],
    "two at a time": ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"],
}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        for index, (title, overrides) in enumerate(VARIANTS.items()):
            command = [*SEARCH, *OVERRIDES, *overrides, f"hydra.sweep.dir={index}"]
            print(f"{title}: {time_command(command, Path(name)).seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
