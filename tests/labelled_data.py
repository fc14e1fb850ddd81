"""Tiny labelled data in which only the context can tell the answer."""

import json
import random

CUES = {"mr": "PER", "in": "LOC"}
FILLERS = ["we", "saw", "it", "rain", "today", "again"]


def _generate_name(choose):
    return "".join(choose("bdklmnrst") + choose("aeiou") for _ in range(3)).title()


def generate_tagged_sentences(count, seed=0):
    """Names are random. The word before one gives its type."""
    choose = random.Random(seed).choice
    for _ in range(count):
        cue = choose(list(CUES))
        names = [
            (_generate_name(choose), f"{prefix}-{CUES[cue]}") for prefix in choose(["B", "BI"])
        ]
        before, after = (
            [(choose(FILLERS), "O") for _ in range(choose(range(4)))] for _ in range(2)
        )
        yield [*before, (cue, "O"), *names, *after, (".", "O")]


def format_columns(sentences):
    return "".join("".join(" ".join(row) + "\n" for row in rows) + "\n" for rows in sentences)


def generate_classified_texts(count, seed=0):
    """`not` negates the next word, and both classes use the same words."""
    choose = random.Random(seed).choice
    for _ in range(count):
        word, negated = choose(["good", "bad"]), choose([True, False])
        phrase = f"not {word} it" if negated else f"{word} not it"
        yield "pos" if (word == "good") != negated else "neg", f"{choose(FILLERS)} {phrase}"


def generate_squad(count, seed=0):
    """Each passage has three facts, and each question asks for one."""
    choose, paragraphs = random.Random(seed).choice, []
    for number in range(count):
        facts = [(_generate_name(choose), _generate_name(choose)) for _ in range(3)]
        context = " ".join(f"{who} lives in {where}." for who, where in facts)
        who, where = choose(facts)
        answers = [{"text": where, "answer_start": context.index(where)}]
        question = {"id": f"q{number}", "question": f"Where does {who} live?", "answers": answers}
        paragraphs.append({"context": context, "qas": [question]})
    return {"data": [{"title": "homes", "paragraphs": paragraphs}]}


def generate_parsed_sentences(count, seed=0):
    """The last noun decides its phrase's head. An adjective after an adverb is non-projective."""
    choose = random.Random(seed).choice
    for _ in range(count):
        noun = choose(["tails", "spots", "glasses", "joy"])
        phrase = ("thing", "nmod") if noun in ("tails", "spots") else ("verb", "obl")
        words = {
            "who": (choose(["we", "it"]), "PRON", "verb", "nsubj"),
            "verb": (choose(["saw", "met"]), "VERB", None, "root"),
            **choose([{}, {"the": ("the", "DET", "thing", "det")}]),
            "thing": (choose(["cats", _generate_name(choose)]), "NOUN", "verb", "obj"),
            **choose(
                [
                    {},
                    {"with": ("with", "ADP", "noun", "case"), "noun": (noun, "NOUN", *phrase)},
                    {"with": ("with", "ADP", "noun", "case"), "noun": (noun, "NOUN", *phrase)},
                    {
                        "when": ("today", "ADV", "verb", "advmod"),
                        "how": ("asleep", "ADJ", "thing", "acl"),
                    },
                ]
            ),
            **choose([{}, {"end": (".", "PUNCT", "verb", "punct")}]),
        }
        numbers = {name: number for number, name in enumerate([None, *words])}
        yield [(form, tag, numbers[head], label) for form, tag, head, label in words.values()]


def treebank(sentences):
    return "".join(
        f"# sent_id = {number}\n"
        + "".join(
            "{}\t{}\t_\t{}\t_\t_\t{}\t{}\t_\t_\n".format(i + 1, *r) for i, r in enumerate(rows)
        )
        + "\n"
        for number, rows in enumerate(sentences)
    )


FILES = {
    "parsing": ("conllu", lambda *size: treebank(generate_parsed_sentences(*size))),
    "tagging": ("conll", lambda *size: format_columns(generate_tagged_sentences(*size))),
    "classification": (
        "txt",
        lambda *s: "".join(f"{y} {x}\n" for y, x in generate_classified_texts(*s)),
    ),
    "reading": ("json", lambda *size: json.dumps(generate_squad(*size))),
}
