"""Fine-tuning and prediction against the `transformers` Trainer and pipeline, on the same encoder.

The Trainer runs the settings of its task guides, and then the same with its fastest flags. Its time
is that of `train()` alone. nlpexp's includes validation and saving the best weights.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import nlpexp
from nlpexp.data.labels import LabelSettings
from nlpexp.data.sentences import Sentences
from nlpexp.data.sources import FileText
from nlpexp.runs.directory import Run
from nlpexp.tasks import get_example_kind
from nlpexp.tasks.tagging.data import score_tags
from nlpexp.utils.devices import choose_device, has_bf16

GUIDE_ARGUMENTS: dict[str, Any] = {
    "learning_rate": 2e-5,
    "per_device_train_batch_size": 16,
    "num_train_epochs": 2,
    "weight_decay": 0.01,
}
RECIPES = {"classification": "transformer_classifier", "tagging": "transformer_tagger"}
PIPELINE_BATCH_SIZES = (1, 32, 256)
PREDICTION_ROUNDS = 3
IGNORE_INDEX = -100


class Peer:
    """The Trainer and the pipeline, on the examples that nlpexp reads."""

    def __init__(self, task: str, encoder: str, train_path: Path, valid_path: Path) -> None:
        kind = get_example_kind(task)
        assert kind
        self.train, self.valid = (
            kind.read(FileText([path]), LabelSettings(), None) for path in (train_path, valid_path)
        )
        self.encoder, self.is_tagging = encoder, task == "tagging"
        self.labels = kind.choose_labels(self.train, None)
        self.names = sorted({name for row in self._list_labels(self.train) for name in row})
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(encoder, add_prefix_space=True)

    def _list_labels(self, examples: Any) -> list[list[str]]:
        if self.is_tagging:
            return list(self.labels.convert_to_iob2(examples.tags))
        return [[label] for label in examples.labels]

    def _encode(self, examples: Any) -> list[dict[str, Any]]:
        rows = []
        for words, labels in zip(examples.words, self._list_labels(examples), strict=True):
            encoding = self.tokenizer(words, is_split_into_words=True, truncation=True)
            ids = [self.names.index(label) if label in self.names else 0 for label in labels]
            owners = encoding.word_ids()
            targets = self.is_tagging and [  # on each word's first subword
                IGNORE_INDEX if word in (None, previous) else ids[word]
                for word, previous in zip(owners, [None, *owners], strict=False)
            ]
            rows.append({**encoding, "labels": targets or ids[0]})
        return rows

    def fine_tune(self, directory: str, **flags: Any) -> tuple[float, float]:
        """Return the seconds of training, and the final validation score."""
        transformers.set_seed(0)
        head = "Token" if self.is_tagging else "Sequence"
        self.model = getattr(transformers, f"AutoModelFor{head}Classification").from_pretrained(
            self.encoder, id2label=dict(enumerate(self.names)), dtype=torch.float32
        )
        collator = "ForTokenClassification" if self.is_tagging else "WithPadding"
        arguments = GUIDE_ARGUMENTS | flags | {"use_cpu": not torch.cuda.is_available()}
        trainer = transformers.Trainer(
            self.model,
            transformers.TrainingArguments(
                directory, save_strategy="no", disable_tqdm=True, logging_strategy="no", **arguments
            ),
            getattr(transformers, f"DataCollator{collator}")(self.tokenizer),
            self._encode(self.train),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        seconds = measure_seconds(trainer.train)
        trainer.args.train_sampling_strategy = "random"  # or it would reorder the predictions
        trainer.args.per_device_eval_batch_size = 64
        result = trainer.predict(self._encode(self.valid))
        predicted, expected = result.predictions.argmax(-1), result.label_ids
        if not self.is_tagging:
            return seconds, float(np.mean(predicted == expected))
        tags = Sentences(self.names, predicted[expected != IGNORE_INDEX], self.valid.words.edges)
        return seconds, score_tags(self.valid.words, self.valid.tags, tags, self.labels).metrics[
            "f1"
        ]

    def create_pipeline(self, device: torch.device) -> Any:
        """Return the pipeline of the last model, in bfloat16 if `device` has it."""
        self.model.__dict__.pop("forward", None)  # the Trainer's autocast wrapper
        model = self.model.to(torch.bfloat16 if has_bf16(device) else torch.float32).eval()
        task = "token-classification" if self.is_tagging else "text-classification"
        options = {"aggregation_strategy": "simple"} if self.is_tagging else {}
        return transformers.pipeline(
            task, model, tokenizer=self.tokenizer, device=device, **options
        )


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall time of `function`."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def compare_training(peer: Peer, overrides: list[str], epochs: list[int], scratch: str) -> Run:
    """Run the Trainer, and then nlpexp for each of `epochs` until it has the Trainer's scores."""
    is_bf16, scores = has_bf16(choose_device("auto")), []
    fastest = {"bf16": is_bf16, "train_sampling_strategy": "group_by_length"}
    for name, flags in {"as documented": {}, "with its fastest flags": fastest}.items():
        seconds, score = peer.fine_tune(scratch, **flags)
        scores.append(score)
        print(f"Trainer {name}: {score:.4f} in {seconds:.1f} s", flush=True)
    for count in epochs:
        limit = f"trainer.max_epochs={count}", f"hydra.run.dir={scratch}/{count}"
        run = nlpexp.train(*overrides, *limit, quiet=True)
        score = run.metrics["valid"][run.metrics["goal"]["metric"]]
        print(f"nlpexp, {count} epochs: {score:.4f} in {run.metrics['seconds']:.1f} s", flush=True)
        if score >= max(scores):
            break
    return run


def compare_prediction(peer: Peer, run: Run) -> None:
    """Predict the validation texts in turns, and print the median rate of each predictor."""
    pipeline = peer.create_pipeline(choose_device("auto"))
    predictors = {
        f"pipeline, batches of {size}": partial(pipeline, batch_size=size)
        for size in PIPELINE_BATCH_SIZES
    }
    predictors["nlpexp"] = nlpexp.load(run).predict
    texts = [" ".join(words) for words in peer.valid.words]
    for predict in predictors.values():
        predict(texts[:32])
    rounds = [
        [measure_seconds(partial(predict, texts)) for predict in predictors.values()]
        for _ in range(PREDICTION_ROUNDS)
    ]
    for name, seconds in zip(predictors, np.median(rounds, axis=0), strict=True):
        print(f"{name}: {len(texts) / seconds:,.1f} texts a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=RECIPES)
    parser.add_argument("encoder", help="a hub id or a directory")
    parser.add_argument("train", type=Path, help="tokenised texts with labels, or tagged words")
    parser.add_argument("valid", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="overrides for nlpexp")
    parser.add_argument("--epochs", type=int, nargs="+", default=[1, 2, 4], help="nlpexp's runs")
    parser.add_argument("--prediction-only", action="store_true", help="train for one step")
    options = parser.parse_args()
    if options.prediction_only and options.task == "tagging":
        parser.error("a tagger's speed depends on its entities, so it must be trained")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    peer = Peer(options.task, options.encoder, options.train, options.valid)
    overrides = [f"model={RECIPES[options.task]}", f"embeddings.transformer={options.encoder}"]
    overrides += ["dataset=files", f"dataset.train={options.train}"]
    overrides += [f"dataset.valid={options.valid}", *options.settings]

    with tempfile.TemporaryDirectory() as scratch:
        if options.prediction_only:
            peer.fine_tune(scratch, max_steps=1)
            limit = "trainer.max_steps=1", f"hydra.run.dir={scratch}/run"
            run = nlpexp.train(*overrides, *limit, quiet=True)
        else:
            run = compare_training(peer, overrides, options.epochs, scratch)
        compare_prediction(peer, run)


if __name__ == "__main__":
    main()
