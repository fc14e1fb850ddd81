"""UDPipe 1's parser with its default settings, for benchmark_parsers.py.

    udpipe_peer.py train MODEL TRAIN [VALID]    prints the seconds that training took
    udpipe_peer.py parse MODEL OPTIONS FILE     prints the parsed file; OPTIONS may be "default"

Both expect files whose only inputs are FORM and UPOS.
"""

import sys
import time
from pathlib import Path

from ufal import udpipe


def read_sentences(path: str) -> udpipe.Sentences:
    reader = udpipe.InputFormat.newConlluInputFormat()
    reader.setText(Path(path).read_text("utf-8"))
    sentences, sentence = udpipe.Sentences(), udpipe.Sentence()
    while reader.nextSentence(sentence):
        sentences.append(sentence)
        sentence = udpipe.Sentence()
    return sentences


def train(model: str, train_file: str, valid_file: str | None = None) -> None:
    data = (
        read_sentences(train_file),
        read_sentences(valid_file) if valid_file else udpipe.Sentences(),
    )
    error, none = udpipe.ProcessingError(), udpipe.Trainer.NONE
    start = time.perf_counter()
    trained = udpipe.Trainer.train(
        "morphodita_parsito", *data, none, none, udpipe.Trainer.DEFAULT, error
    )
    if error.occurred():
        sys.exit(error.message)
    print(time.perf_counter() - start)
    Path(model).write_bytes(trained)


def parse(model: str, options: str, file: str) -> None:
    loaded = udpipe.Model.load(model)
    options = udpipe.Pipeline.DEFAULT if options == "default" else options
    pipeline = udpipe.Pipeline(loaded, "conllu", udpipe.Pipeline.NONE, options, "conllu")
    sys.stdout.write(pipeline.process(Path(file).read_text("utf-8")))


if __name__ == "__main__":
    {"train": train, "parse": parse}[sys.argv[1]](*sys.argv[2:])
