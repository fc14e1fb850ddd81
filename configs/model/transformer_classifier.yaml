# @package _global_
# classifier on a pretrained Transformer
defaults:
  - /task: classification
  - shared/transformer
  - _self_
  - override /dataset: sentiment_sample

model:
  _target_: nlpexp.models.lstm_classifier.LstmClassifier
  layers: 0 # of a BiLSTM over the encoder
  pooling: mean # or max
  dropout: 0.1
  cell: lstm # or gru, rnn
  hidden: 128 # in each direction

tuned:
  batch_size: 32
