"""Time a training step of each recurrent cell at the same size, and generation against length."""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict

import nlpexp

CELLS = {
    "lstm": ["model=lstm_lm"],
    "gru": ["model=gru_lm"],
    **{f: ["model=rnn_lm", f"model.activation={f}"] for f in ("tanh", "sigmoid", "hard_tanh")},
}
# A small vocabulary keeps the softmax from hiding the cell.
COMMON = ["dataset.max_vocab=2000", "device=cpu"]
STEPS = 40
ROUNDS = 3


def train(scratch: str, *settings: str) -> nlpexp.Run:
    run_dir = f"hydra.run.dir={tempfile.mkdtemp(dir=scratch)}"
    return nlpexp.train(*COMMON, *settings, run_dir, quiet=True)


def time_steps(scratch: str, width: int) -> None:
    times = defaultdict(list)
    for _ in range(ROUNDS):  # in turn, in case the machine's speed drifts
        for name, cell in CELLS.items():
            run = train(scratch, *cell, f"model.dim={width}", f"trainer.max_steps={STEPS}")
            times[name].append((run.metrics["seconds"] - run.metrics["validation_seconds"]) / STEPS)
    medians = (f"{name} {1000 * statistics.median(each):.1f}" for name, each in times.items())
    print(f"Milliseconds a step at width {width}:", ", ".join(medians))


def time_generation(scratch: str, model: str) -> None:
    lm = nlpexp.load(train(scratch, f"model={model}", "trainer.max_steps=1"), device="cpu")
    costs = []
    for tokens in (200, 2000):
        started = time.perf_counter()
        lm.generate(tokens=tokens)
        costs.append(f"{1000 * (time.perf_counter() - started) / tokens:.2f} of {tokens}")
    print(f"Milliseconds a generated token, {model}:", ", ".join(costs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("widths", type=int, nargs="*", default=[128, 256, 384])
    widths = parser.parse_args().widths
    with tempfile.TemporaryDirectory() as scratch:
        for width in widths:
            time_steps(scratch, width)
        for model in ("lstm_lm", "transformer_lm", "ngram_lm"):
            time_generation(scratch, model)


if __name__ == "__main__":
    main()
