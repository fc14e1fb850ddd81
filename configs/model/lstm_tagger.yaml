# @package _global_
# bidirectional recurrent tagger of entities or parts of speech
defaults:
  - /task: tagging
  - _self_
  - override /dataset: entities_sample

model:
  _target_: nlpexp.models.lstm_tagger.LstmTagger
  cell: lstm # or gru, rnn
  hidden: 128 # in each direction
  layers: 2
  character_dim: 32
  dropout: 0.5

tuned:
  batch_size: ${by_device:48,128}
  adamw:
    lr: ${by_device:0.004,0.006}
    weight_decay: ${by_device:0.3,0.45}
    beta2: 0.95
