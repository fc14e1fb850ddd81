# @package _global_
# accurate dependency parser: a BiLSTM scores every arc
defaults:
  - /task: word_model
  - _self_
  - override /dataset: treebank_sample

task: parsing

model:
  _target_: nlpexp.models.biaffine_parser.BiaffineParser
  use_tags: true # read each word's UPOS
  decoder: mst # any tree; or eisner, for projective ones
  cell: lstm # or gru, rnn
  hidden: 128 # in each direction
  arc_dim: 192
  label_dim: 128
  character_dim: 32
  tag_dropout: 0.05 # the probability that training replaces a tag with the unknown tag
  # null: chosen from the size of the training data.
  layers: null
  dropout: null
  word_dropout: null
  rare_word_dropout: null

tuned:
  batch_size: ${by_device:32,96}
  adamw:
    lr: ${by_device:0.004,0.006}
    weight_decay: ${by_device:0.3,0.45}
    beta2: 0.95
    embedding_lr_scale: 1.0
