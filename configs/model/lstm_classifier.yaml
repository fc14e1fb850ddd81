# @package _global_
# bidirectional recurrent classifier of sentences and other texts
defaults:
  - /task: classification
  - _self_
  - override /dataset: sentiment_sample

model:
  _target_: nlpexp.models.lstm_classifier.LstmClassifier
  cell: lstm # or gru, rnn
  hidden: 64 # in each direction
  layers: 1 # 0: pool the word vectors themselves
  pooling: max # or mean, final
  dropout: 0.5
  rare_word_dropout: 4.0

tuned:
  batch_size: ${by_device:32,64}
  adamw:
    lr: ${by_device:0.004,0.0055}
    embedding_lr_scale: 1.0
    weight_decay: ${by_device:0.1,0.15}
