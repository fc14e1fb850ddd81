# @package _global_
# fixed-window neural language model
defaults:
  - shared/neural_lm
  - _self_

model:
  _target_: nlpexp.models.window_lm.WindowLM
  window: 5 # tokens of context
  activation: relu # or tanh, hard_tanh, sigmoid

tuned:
  adamw: {lr: 0.004, embedding_lr_scale: 3.0}
