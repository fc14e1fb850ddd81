from pathlib import Path

import numpy as np
import pytest

from nlpexp.tasks.word_vectors.predictor import WordVectors
from nlpexp.wordnet import meanings

pytestmark = pytest.mark.skipif(
    not Path("/usr/share/wordnet/data.noun").exists(), reason="needs Debian's wordnet-base"
)


def test_panda_up_to_entity():
    assert "giant panda" in (panda := meanings("Pandas")[0]).synonyms
    assert panda.hypernyms[:4] == ["procyonid", "carnivore", "placental", "mammal"]
    assert panda.hypernyms[-3:] == ["object", "physical entity", "entity"]


def test_synonyms_by_part_of_speech_beside_neighbours(cli):
    table = np.array([[1, 0], [1, 0.1], [1, 1]], np.float32)
    WordVectors(["good", "bad", "honest"], table).save("vectors.txt")
    lines = cli("wordnet", "good", "--vectors", "vectors.txt").out.splitlines()
    assert [line for line in lines if line.isalpha()] == ["noun", "adjective", "adverb"]
    assert any("commodity, trade good, good" in line for line in lines)
    assert lines[-2:] == ["  0.995  bad", "  0.707  honest *"]


def test_mistakes(cli):
    assert "not in WordNet. Near spellings: giraffe" in cli("wordnet", "girafe").err
    assert "holds no data.noun" in cli("wordnet", "panda", "--folder", ".").err
