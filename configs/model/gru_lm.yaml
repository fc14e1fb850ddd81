# @package _global_
# GRU language model
defaults:
  - shared/recurrent_lm
  - _self_

model:
  _target_: nlpexp.models.gru_lm.GruLM

tuned:
  adamw: {lr: 0.004, embedding_lr_scale: 3.0}
