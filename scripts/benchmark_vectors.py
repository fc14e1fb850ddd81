"""Time word2vec beside gensim, and GloVe beside Stanford's tools. gensim scores all the vectors.

CORPUS is text in the format of text8. Run nothing else meanwhile.
"""

import argparse
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import smart_open
from gensim.models import KeyedVectors
from gensim.test.utils import datapath
from timing import extract_numbers, time_command, time_training

from nlpexp.utils.threads import count_available_cores

PARTS = ("training", "whole", "dimensions", "best", "glove", "scaling", "threads", "gpu")
THREADS = count_available_cores()
ARCHITECTURES = {"skipgram": 1, "cbow": 0}
MODELS = {
    "skipgram": ["model=word2vec", "trainer.max_epochs=3"],
    "cbow": ["model=word2vec", "model.architecture=cbow", "trainer.max_epochs=3"],
    "glove": ["model=glove", "trainer.max_epochs=5"],
}

# corpus_file is gensim's fastest way. All else is its default, and ours: window 5, 5 negatives,
# subsampling at 1e-3 and a minimum count of 5.
GENSIM = """
import sys, time
from gensim.models import Word2Vec
corpus, sg, dim, epochs, workers = sys.argv[1], *map(int, sys.argv[2:])
model = Word2Vec(sg=sg, vector_size=dim, workers=workers)
model.build_vocab(corpus_file=corpus)
started = time.perf_counter()
model.train(corpus_file=corpus, total_words=model.corpus_total_words, epochs=epochs)
print("trained in", time.perf_counter() - started)
model.wv.save_word2vec_format("gensim.bin", binary=True)
"""


class Benchmark:
    def __init__(self, corpus: Path, scratch: Path) -> None:
        self.scratch, self.text, self.lines = scratch, scratch / "text", scratch / "lines"
        with smart_open.open(corpus, "rb") as source:
            self.text.write_bytes(source.read())
        # gensim reads by lines, and silently drops words unless they are well under 10,000 long.
        self.lines.write_bytes(re.sub(rb"((?:\s*\S++){1000}) ", rb"\1\n", self.text.read_bytes()))
        self.data = ["dataset=files", f"dataset.train={self.text}", f"threads={THREADS}"]
        self.cache = scratch / "cache"
        self.skipgram_seconds = 0.0
        for settings in MODELS.values():  # Numba compiles once for an installation
            time_training(scratch, *settings, "trainer.max_steps=1", *self.data, cache=self.cache)

    def compare_word2vec(
        self, architecture: str, dim: int, epochs: int, is_whole: bool, scored: bool
    ) -> None:
        options = map(str, (self.lines, ARCHITECTURES[architecture], dim, epochs, THREADS))
        whole, printed, _ = time_command([sys.executable, "-c", GENSIM, *options], self.scratch)
        peer = whole if is_whole else extract_numbers(r"trained in (\S+)", printed)[0]
        settings = [
            f"model.architecture={architecture}",
            f"model.dim={dim}",
            f"trainer.max_epochs={epochs}",
        ]
        run = time_training(
            self.scratch,
            "model=word2vec",
            *settings,
            *self.data,
            cache=None if is_whole else self.cache,
        )
        ours = run.seconds if is_whole else run.training_seconds
        what = "whole command" if is_whole else "training"
        print_ratio(f"{architecture}, {dim} dimensions, {epochs} epochs, {what}", ours, peer)
        if scored:
            print(f"  nlpexp {score_file(run.run_directory / 'vectors.bin')}")
            print(f"  gensim {score_file(self.scratch / 'gensim.bin')}")
        if (architecture, dim, epochs, is_whole) == ("skipgram", 128, 3, False):
            self.skipgram_seconds = peer

    def score_best_recipe(self) -> None:
        limit = f"trainer.max_seconds={self.skipgram_seconds:.1f}"
        run = time_training(
            self.scratch, "experiment=best_vectors", limit, *self.data, cache=self.cache
        )
        print(f"experiment=best_vectors {limit}: {score_file(run.run_directory / 'vectors.bin')}")

    def compare_glove(self, tools: Path) -> None:
        """Time GloVe beside Stanford's `tools`, with the settings of their demo."""
        steps = [
            "vocab_count -min-count 5 < text > vocab",
            "cooccur -memory 4 -vocab-file vocab -window-size 15 < text > counts",
            "shuffle -memory 4 < counts > shuffled",
            f"glove -save-file stanford -threads {THREADS} -input-file shuffled -x-max 10 -iter 15 "
            "-vector-size 50 -binary 0 -write-header 1 -vocab-file vocab",
        ]
        directory = shlex.quote(str(tools.resolve()))
        peer = sum(
            time_command(["sh", "-c", f"{directory}/{step}"], self.scratch)[0] for step in steps
        )
        settings = ["model.dim=50", "model.window=15", "model.x_max=10", "trainer.max_epochs=15"]
        run = time_training(self.scratch, "model=glove", *settings, *self.data)
        print_ratio("GloVe, whole command", run.seconds, peer)
        print(f"  nlpexp {score_file(run.run_directory / 'vectors.bin')}")
        print(f"  Stanford {score_file(self.scratch / 'stanford.txt')}")

    def measure_scaling(self) -> None:
        """Time ten copies of the corpus, with a minimum count that keeps the vocabulary."""
        text = self.text.read_bytes()
        with (self.scratch / "tenfold").open("wb") as file:
            file.writelines([text] * 10)
        tenfold = [f"dataset.train={self.scratch / 'tenfold'}", "dataset.min_count=50"]
        for model in ("word2vec", "glove"):
            settings = [f"model={model}", "trainer.max_epochs=2", *self.data]
            once, ten = (time_training(self.scratch, *settings, *more) for more in ([], tenfold))
            print(
                f"{model}, 2 epochs, whole command: {once.seconds:.1f} s, {once.peak_mb:.0f} MB; "
                f"tenfold {ten.seconds:.1f} s, {ten.peak_mb:.0f} MB; "
                f"{ten.seconds / once.seconds:.1f} times as long"
            )

    def compare_threads(self) -> None:
        """Time training on 1, 2, 4 and more threads, and compare the vectors byte by byte."""
        counts = sorted({THREADS, *(2**power for power in range(THREADS.bit_length()))})
        for name, settings in MODELS.items():
            runs = [
                time_training(
                    self.scratch, *settings, *self.data, f"threads={count}", cache=self.cache
                )
                for count in counts
            ]
            for count, run in zip(counts, runs, strict=True):
                print_ratio(
                    f"{name}, {count} threads", run.training_seconds, runs[0].training_seconds
                )
            files = {(run.run_directory / "vectors.bin").read_bytes() for run in runs}
            print(f"  the vectors {'are identical' if len(files) == 1 else 'DIFFER'}")

    def compare_devices(self, gpu: str) -> None:
        """Time training on GPU number `gpu` against all cores, and skip-gram against gensim."""
        for name, settings in MODELS.items():
            on_gpu, on_cpu = (
                time_training(
                    self.scratch, *settings, *self.data, device, cache=self.cache, gpu=gpu
                )
                for device in ("device=cuda", "device=cpu")
            )
            seconds = on_gpu.training_seconds
            print_ratio(f"{name}, GPU against CPU", seconds, on_cpu.training_seconds)
            if name == "skipgram" and self.skipgram_seconds:
                print_ratio(f"{name}, GPU against gensim", seconds, self.skipgram_seconds)
            print(f"  GPU {score_file(on_gpu.run_directory / 'vectors.bin')}")
            print(f"  CPU {score_file(on_cpu.run_directory / 'vectors.bin')}")


def print_ratio(title: str, ours: float, peer: float) -> None:
    print(f"{title}: {ours:.2f} s against {peer:.2f} s, {peer / ours:.1f} times as fast")


def score_file(path: Path) -> str:
    vectors = KeyedVectors.load_word2vec_format(path, binary=path.suffix == ".bin")
    analogies, _ = vectors.evaluate_word_analogies(datapath("questions-words.txt"), 30_000)
    _, wordsim, _ = vectors.evaluate_word_pairs(datapath("wordsim353.tsv"))
    return f"analogies {analogies:.3f}, WordSim-353 {wordsim.statistic:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", metavar="CORPUS", type=Path)
    parser.add_argument("--glove", type=Path, metavar="DIR", help="holds Stanford's built tools")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:-1])
    parser.add_argument("--gpu", default="0", help="its number, for the part 'gpu' (default: 0)")
    options = parser.parse_args()
    if "glove" in options.parts and not shutil.which("cooccur", path=options.glove or ""):
        parser.error(
            "the part 'glove' needs --glove, a directory that holds cooccur and the others"
        )

    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(options.corpus, Path(scratch))
        for architecture in ARCHITECTURES:
            if {"training", "best"}.intersection(options.parts):
                benchmark.compare_word2vec(architecture, 128, 3, is_whole=False, scored=True)
            if "whole" in options.parts:
                benchmark.compare_word2vec(architecture, 128, 5, is_whole=True, scored=False)
            for dim in (50, 100, 150, 300) if "dimensions" in options.parts else ():
                benchmark.compare_word2vec(architecture, dim, 1, is_whole=False, scored=False)
        if "best" in options.parts:
            benchmark.score_best_recipe()
        if "glove" in options.parts:
            benchmark.compare_glove(options.glove)
        if "scaling" in options.parts:
            benchmark.measure_scaling()
        if "threads" in options.parts:
            benchmark.compare_threads()
        if "gpu" in options.parts:
            benchmark.compare_devices(options.gpu)


if __name__ == "__main__":
    main()
