# @package _global_
# plain recurrent language model
defaults:
  - shared/recurrent_lm
  - _self_

model:
  _target_: nlpexp.models.rnn_lm.RnnLM
  activation: tanh # or sigmoid, hard_tanh, relu

tuned:
  adamw: {lr: 0.002, embedding_lr_scale: 8.0}
  adam: {lr: 0.0015, embedding_lr_scale: 6.0}
  rmsprop: {lr: 0.0007, embedding_lr_scale: 6.0}
  adagrad: {lr: 0.015, embedding_lr_scale: 6.0}
  sgd: {lr: 0.5, embedding_lr_scale: 10.0}
  xavier: {gain: 1.0}
