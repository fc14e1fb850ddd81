"""`nlpexp compare`, on copies of real runs with synthetic scores."""

import csv
import io
import json
import re
import statistics
from pathlib import Path

import pytest
import scipy.stats
import yaml

import nlpexp

SPECIAL_CHARACTERS = "=1+1 <script> $a_b$ | % & #"
# By hidden size: the validation and test perplexity of each seed. The test set would rank them
# in reverse.
SCORES = {8: [(12.0, 5.0), (15.0, 6.0), (13.5, 7.0)], 16: [(10.0, 9.0), (10.5, 9.5)]}


@pytest.fixture
def add_run(trained_run):
    def add_run(directory, seed, valid, test, changes={}, **metrics):  # noqa: B006
        config = yaml.safe_load((trained_run.path / "config.yaml").read_text()) | {"seed": seed}
        for key, value in changes.items():
            section, _, name = key.rpartition(".")
            (config[section] if section else config)[name] = value
        scores = {"valid": {"perplexity": valid}, "test": {"perplexity": test}}
        curves = {"valid/perplexity": [[100 + seed, 1, valid + 10], [300, 2, valid]]}
        Path(directory).mkdir(parents=True)
        Path(directory, "config.yaml").write_text(yaml.safe_dump(config))
        Path(directory, "metrics.json").write_text(
            json.dumps(trained_run.metrics | scores | metrics)
        )
        Path(directory, "curves.json").write_text(json.dumps(curves))

    return add_run


@pytest.fixture
def sweep(add_run):
    for hidden, scores in SCORES.items():
        for seed, pair in enumerate(scores):
            add_run(
                f"s/{hidden}/{seed}", seed, *pair, {"model.hidden": hidden, "threads": 1 + seed}
            )


def test_ranks_by_validation_with_std_and_welch_interval(sweep, cli):
    ((best, worst),) = (table["rows"] for table in nlpexp.compare("s", "s/8")["tables"])
    assert (best["settings"], worst["settings"]) == ({"model.hidden": 16}, {"model.hidden": 8})
    assert (best["seeds"], worst["seeds"]) == ([0, 1], [0, 1, 2])
    for index, split in enumerate(("valid", "test")):
        worse_scores, better_scores = (
            [pair[index] for pair in SCORES[hidden]] for hidden in (8, 16)
        )
        stats = {"mean": statistics.mean(worse_scores), "std": statistics.stdev(worse_scores)}
        assert worst[split]["perplexity"] == pytest.approx(stats)
        interval = scipy.stats.ttest_ind(
            worse_scores, better_scores, equal_var=False
        ).confidence_interval()
        assert [*worst["difference"][split].values()][1:] == pytest.approx(interval)
    assert json.loads(cli("compare", "s", "--json").out) == nlpexp.compare("s")
    lines = [re.split(r"  +", line) for line in cli("compare", "s").out.splitlines()]
    assert lines[0][:5] == ["rank", "model.hidden", "seeds", "valid perplexity", "difference"]
    assert lines[2][:5] == ["2", "8", "3", "13.50 ± 1.50", "+3.25 (-0.16 to +6.66)"]
    assert "-3.25 (" in cli("compare", "s", "--baseline", "model.hidden=8").out
    assert "No finished run has" in cli("compare", "s", "--baseline", "model.hidden=9").err


def test_duplicate_seed_counts_once(sweep, add_run):
    add_run("s/again", 0, 10.0, 9.0, {"model.hidden": 16})
    best = nlpexp.compare("s")["tables"][0]["rows"][0]
    assert best["valid"]["perplexity"] == pytest.approx({"mean": 10.25, "std": 0.5 / 2**0.5})


def test_reports_skipped_runs(sweep, add_run, cli):
    add_run("s/failed", 5, 1.0, 1.0, status="failed")
    add_run("s/broken", 5, 1.0, 1.0)
    Path("s/broken/metrics.json").write_text("[")
    comparison = nlpexp.compare("s")
    assert len(comparison["tables"][0]["rows"]) == 2
    assert re.fullmatch(r"Left out: 1 unreadable \(.*broken\), 1 failed\.", *comparison["notes"])
    assert "None of the 1 runs has finished" in cli("compare", "s/failed").err
    assert "Found no run in nowhere" in cli("compare", "s", "nowhere").err


def test_perplexities_over_other_vocabularies_or_data_are_not_ranked_together(train, corpus):
    Path("other.txt").write_text((corpus / "valid.txt").read_text() * 2)
    other_data = "dataset.valid=other.txt"
    changes = ["model=gru_lm", "model=lstm_lm", "dataset.max_vocab=8", other_data]
    comparison = nlpexp.compare(*(train("trainer.max_steps=2", change) for change in changes))
    assert [len(table["rows"]) for table in comparison["tables"]] == [2, 1, 1]
    assert "differ in validation data and vocabulary" in comparison["notes"][0]
    assert {*comparison["tables"][0]["rows"][0]["settings"]} == {
        "model",
        "dataset.valid",
        "dataset.max_vocab",
    }


def test_settings_are_escaped_in_every_format(sweep, add_run, cli):
    add_run("s/odd", 0, 20.0, 20.0, {"dataset.column": SPECIAL_CHARACTERS, "model.hidden": 8})
    rows = list(csv.DictReader(io.StringIO(cli("compare", "s", "--format", "csv").out)))
    assert rows[2]["dataset.column"] == f"'{SPECIAL_CHARACTERS}"
    assert [row["valid.perplexity.mean"] for row in rows] == ["10.25", "13.5", "20.0"]
    markdown, latex = (cli("compare", "s", "--format", form).out for form in ("markdown", "latex"))
    assert r"=1+1 \<script\> \$a_b\$ \| % \& #" in markdown
    assert r"=1+1 \textless{}script\textgreater{} \$a\_b\$ \textbar{} \% \& \#" in latex

    assert cli("compare", "s", "--out", "report.html").status == 0
    page = Path("report.html").read_text("utf-8")
    assert page.count("<svg") == 3 and "<script" not in page and page.count("$a_b$") > 2
    assert not re.search(r'(src|href)="[^#]', page)
    assert "exists" in cli("compare", "s", "--out", "report.html").err


def test_mean_curves_cover_the_range_shared_by_all_seeds(sweep, cli):
    assert cli("compare", "s", "--curves", "c.pdf", "--against", "steps").status == 0
    assert Path("c.pdf").read_bytes().startswith(b"%PDF")
    rows = [row for row in csv.reader(Path("c.csv").read_text().splitlines()) if "16" in row[1]]
    first = [20 - 10 / 200, 20.5]  # at step 101
    assert [list(map(float, row[3:])) for row in rows] == [
        pytest.approx([101, statistics.mean(first), statistics.stdev(first)]),
        pytest.approx([300, 10.25, statistics.stdev([10, 10.5])]),
    ]


def test_history_has_each_step_once_after_resume(train):
    run = train("trainer.max_steps=60", "trainer.valid_steps=20")
    run = nlpexp.train(f"resume={run.path}", "trainer.max_steps=100", quiet=True)
    perplexities = run.history["valid/perplexity"]
    assert list(perplexities) == [20, 40, 60, 80, 100]
    assert min(perplexities.values()) == run.metrics["valid"]["perplexity"]


def test_no_difference_is_given_across_different_test_data(add_run, trained_run, cli):
    data = json.loads(json.dumps(trained_run.metrics["data"]))
    data["splits"]["test"]["sha256"] = "0" * 64
    for seed in range(2):
        add_run(f"s/a{seed}", seed, 10.0 + seed, 5.0 + seed)
        add_run(f"s/b{seed}", seed, 12.0 + seed, 9.0 + seed, data=data)
    comparison = nlpexp.compare("s")
    difference = comparison["tables"][0]["rows"][1]["difference"]
    assert list(difference) == ["valid"] and difference["valid"]["mean"] == 2
    assert "different test data" in comparison["notes"][0]
    assert "difference.test" not in cli("compare", "s", "--format", "csv").out


def test_vectors_scored_on_different_files_are_not_ranked_together(train_vectors):
    runs = []
    for sign in (1, -1):
        pairs = (f"a{n}\t{topic}{n + 1}\t{sign * n}\n" for n in range(7) for topic in "abc")
        Path("pairs.tsv").write_text("".join(pairs))
        runs.append(train_vectors("model=svd", "evaluation.files=pairs.tsv"))
    assert [len(table["rows"]) for table in nlpexp.compare(*runs)["tables"]] == [1, 1]


def test_loggers_do_not_separate_seed_groups(add_run, trained_run):
    add_run("s/plain", 0, 10.0, 9.0)
    choices = yaml.safe_load((trained_run.path / "config.yaml").read_text())["choices"]
    logger = {"choices": choices | {"callbacks": "wandb"}, "callbacks": {"wandb": {"project": "p"}}}
    add_run("s/logged", 1, 11.0, 9.0, logger)
    assert [row["seeds"] for row in nlpexp.compare("s")["tables"][0]["rows"]] == [[0, 1]]


def test_ranks_by_the_monitored_metric(train):
    limits = "trainer.max_steps=1", "trainer.max_steps=60"
    runs = [train("trainer.monitor=accuracy", limit) for limit in limits]
    (table,) = nlpexp.compare(*runs)["tables"]
    assert table["metric"] == "accuracy"
    assert [row["settings"]["trainer.max_steps"] for row in table["rows"]] == [60, 1]


def test_history_ignores_a_partial_last_line():
    lines = [{"step": 5, "seconds": 0.1, "scalars": {"probe": value}} for value in (1.0, 2.0)]
    Path("history.jsonl").write_text("\n".join([*map(json.dumps, lines), '{"step": 6, "sec']))
    assert nlpexp.Run(Path(), {}).history == {"probe": {5: 2.0}}
