# @package _global_
# baseline dependency parser: a linear model scores transitions
defaults:
  - /task: labelled
  - _self_
  - override /dataset: treebank_sample
  - override /optimizer: adagrad

task: parsing

model:
  _target_: nlpexp.models.linear_parser.LinearParser
  use_tags: true # read each word's UPOS
  beam: 1 # 1 is greedy
  rows: null # of the feature hash table; null: chosen from the size of the training data

tuned:
  adagrad: {lr: 0.1, initial_sum: 1.0e-6}
  adamw: {lr: 0.01, weight_decay: 0.0}
  adam: {lr: 0.01}
  rmsprop: {lr: 0.01}
  sgd: {lr: 10.0}
