# @package _global_
# fast dependency parser: a network scores transitions
defaults:
  - /task: word_model
  - _self_
  - override /dataset: treebank_sample

task: parsing

model:
  _target_: nlpexp.models.dependency_parser.DependencyParser
  use_tags: true # read each word's UPOS
  beam: 1 # 1 is greedy
  spelling_dim: 32
  activation: relu # or tanh, hard_tanh, sigmoid
  # null: chosen from the size of the training data.
  hidden: null
  layers: null
  dropout: null
  word_dropout: null
  rare_word_dropout: null
  feature_dropout: null # the dropout probability of a state's minor features

tuned:
  batch_size: 32
  adamw: {lr: 0.005, beta2: 0.98, embedding_lr_scale: 1.0}
