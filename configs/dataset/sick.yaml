# SICK: sentence pairs, with entailment; or relatedness, by dataset.label_type=regression
defaults:
  - shared/text
  - _self_

_target_: nlpexp.data.sources.Named
name: sick
holds: classified texts
presets:
  multiclass: {column: [sentence_A, sentence_B], label_column: entailment_judgment}
  regression: {column: [sentence_A, sentence_B], label_column: relatedness_score}
files:
  train:
    file: SICK_train.txt
    url: https://raw.githubusercontent.com/brmson/dataset-sts/master/data/sts/sick2014/SICK_train.txt
    sha256: 266cf8047149bd1d68138dd30439f3122bff30069740ac6705bb6197d9f1b48e
  valid:
    file: SICK_trial.txt
    url: https://raw.githubusercontent.com/brmson/dataset-sts/master/data/sts/sick2014/SICK_trial.txt
    sha256: 5a88cfb62f8c6bd2a3cce0f2421ba2cb8c2be5ab4a800f6f01e2c64aafb7db56
  test:
    file: SICK_test_annotated.txt
    url: https://raw.githubusercontent.com/brmson/dataset-sts/master/data/sts/sick2014/SICK_test_annotated.txt
    sha256: 2b8aa806658d6fc23c6824c83776c2d4fee7556000817b5ec0f982861413b7d0
