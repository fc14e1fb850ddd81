# @package _global_
# tagger on a pretrained Transformer
defaults:
  - /task: tagging
  - shared/transformer
  - _self_
  - override /dataset: entities_sample

model:
  _target_: nlpexp.models.lstm_tagger.LstmTagger
  layers: 0 # of a BiLSTM over the encoder
  dropout: 0.1
  swap_entities: 0.0
  cell: lstm # or gru, rnn
  hidden: 128 # in each direction

tuned:
  batch_size: 32
