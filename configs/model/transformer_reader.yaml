# @package _global_
# reader on a pretrained Transformer
defaults:
  - /task: reading
  - shared/transformer
  - _self_
  - override /dataset: questions_sample

model:
  _target_: nlpexp.models.lstm_reader.LstmReader
  layers: 0 # of a BiLSTM over the encoder
  dropout: 0.1
  cell: lstm # or gru, rnn
  hidden: 128 # in each direction

tuned:
  batch_size: 16
