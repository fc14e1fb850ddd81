# @package _global_
# The settings of every model that can learn from a teacher's predictions.
distill:
  teacher: null # a run of the same task, or its model directory
  corpus: null # unlabelled text for it to label: a file, directory or glob
  column: null # of a table; null: a classifier's dataset.column, or else text
  encoding: null # null: utf-8
  max_examples: null # label only the first so many sentences or texts
  synthetic_copies: null # of the training data, with other entities, for it to label; null: 4
  repeats: null # of the training data in an epoch; null: a tenth of the epoch, and 1 to 20
  final_share: null # the fraction of the run, at its end, that leaves out the corpus; null: 0
  temperature: null # of a classifier's soft targets; null: 1
  trust_code: null # true: run the user's code that the teacher was saved with
