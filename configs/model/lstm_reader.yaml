# @package _global_
# recurrent reader that finds a question's answer in a passage
defaults:
  - /task: reading
  - _self_
  - override /dataset: questions_sample

model:
  _target_: nlpexp.models.lstm_reader.LstmReader
  cell: lstm # or gru, rnn
  hidden: 64 # in each direction
  layers: 2 # over the passage
  spelling_dim: 32
  word_dropout: 0.05
  rare_word_dropout: 10.0
  dropout: 0.2

tuned:
  batch_size: ${by_device:32,64}
  adamw:
    lr: ${by_device:0.004,0.006}
    weight_decay: 0.1
