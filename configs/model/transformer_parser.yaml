# @package _global_
# dependency parser on a pretrained Transformer
defaults:
  - /task: word_model
  - shared/transformer
  - _self_
  - override /dataset: treebank_sample

task: parsing

model:
  _target_: nlpexp.models.biaffine_parser.BiaffineParser
  use_tags: false # read each word's UPOS
  decoder: mst # any tree; or eisner, for projective ones
  layers: 0 # of a BiLSTM over the encoder
  arc_dim: 512
  label_dim: 128
  dropout: 0.2
  cell: lstm # or gru, rnn
  hidden: 128 # in each direction

tuned:
  batch_size: 32
