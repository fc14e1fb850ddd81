import json
from pathlib import Path

import pytest
import torch
from labelled_data import generate_squad

import nlpexp
from nlpexp.data.questions import Question
from nlpexp.data.tokenizers import Segmenter
from nlpexp.errors import DataError
from nlpexp.tasks.reading.data import EncodedQuestions, score_answer
from nlpexp.tasks.reading.predictor import MAX_ANSWER_TOKENS, decode_spans


@pytest.mark.parametrize(
    ("predicted", "accepted", "exact", "f1"),
    [
        ("The  Denver Broncos!", ["x", "denver broncos"], True, 1),
        ("in 1879, in Ulm", ["1879", "in Ulm"], False, 2 / 3),
        ("well-known", ["well known"], False, 0),
        ("“Ulm”", ["Ulm"], False, 0),  # the script drops only ASCII punctuation
        ("the", ["a"], True, 0),
        ("theatre an", ["theatre"], True, 1),
    ],
)
def test_metrics_equal_the_official_script(predicted, accepted, exact, f1):
    assert score_answer(predicted, accepted) == (exact, pytest.approx(f1))


def test_decode_spans_equals_brute_force():
    torch.manual_seed(0)
    scores = torch.randn(80, 20, 2).log_softmax(0)
    for row, (first, last, probability) in enumerate(
        zip(*decode_spans(scores.numpy()), strict=True)
    ):
        totals = (scores[:, row, :1] + scores[:, row, 1]).triu().tril(MAX_ANSWER_TOKENS - 1)
        totals[totals == 0] = -torch.inf
        assert (first, last) == divmod(int(totals.argmax()), 80)
        assert probability == pytest.approx(totals.max().exp().item())


def test_an_answer_is_found_near_its_offset():
    passage = "Ulm, not New Ulm's mayor, but Ulm."
    answers = [("Ulm", 13), ("Ulm", 15), (" New Ulm", 8), ("ayo", 20)]
    questions = [Question("", "?", passage, "", [answer], "") for answer in answers]
    spans = EncodedQuestions.from_questions(questions, Segmenter("words", {})).find_answer_tokens()
    assert spans.tolist() == [[4, 4], [4, 4], [3, 4], [6, 6]]


def test_answers_from_the_command_line_and_python(labelled_run, cli):
    data, run = generate_squad(3, seed=9), labelled_run("lstm_reader")
    paragraphs = data["data"][0]["paragraphs"]
    expected = {qa["id"]: qa.pop("answers")[0]["text"] for p in paragraphs for qa in p["qas"]}
    Path("record.json").write_text(json.dumps(data, indent=2))
    assert json.loads(cli("predict", run.path, "record.json").out) == expected
    record = {"question": paragraphs[0]["qas"][0]["question"], "context": paragraphs[0]["context"]}
    (answer,) = nlpexp.load(run).predict([record])
    assert answer.text == record["context"][answer.start : answer.end] == expected["q0"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answers": []}, "has no answer"),
        ({"answers": [{"text": "Mars", "answer_start": 0}]}, "not in its passage"),
        ({"answers": [{"text": "lives"}]}, "answer_start"),
        ({"question": None}, "needs text"),
        ({"id": "q0"}, "earlier question"),
    ],
)
def test_invalid_question_error_names_its_id(train_labelled, change, message):
    data = generate_squad(3)
    data["data"][0]["paragraphs"][1]["qas"][0] |= change
    Path("bad.json").write_text(json.dumps(data))
    with pytest.raises(DataError, match=rf"bad\.json, question q[01] .*{message}"):
        train_labelled("lstm_reader", "dataset.train=bad.json")


def test_a_passage_is_held_out_with_all_its_questions():
    run = nlpexp.train("model=lstm_reader", "trainer.max_steps=1", quiet=True)
    assert run.metrics["data"]["splits"]["valid"]["questions"] % 6 == 0
