# @package _global_
# GloVe vectors
defaults:
  - /task: word_vectors
  - _self_
  - override /optimizer: adagrad
  - override /schedule: constant
  - override /init: null

model:
  _target_: nlpexp.models.glove.GloVe
  dim: 100
  window: 15 # words on each side, each counting 1 / distance
  x_max: 10.0 # counts below it weigh less: (count / x_max) ** alpha
  alpha: 0.75
  export: mean # or centre, context
  memory_gb: 2.0 # counts beyond it spill to disk
  use_kernel: true # false: train through autograd, as other optimizers do

trainer:
  batch_size: null # pairs of words a step; null: chosen for you

tuned:
  adagrad: {lr: 1.0, embedding_lr_scale: 0.5, initial_sum: 25.0}
  sgd: {lr: 0.02}
  rmsprop: {lr: 0.01}
  adam: {lr: 0.02}
  adamw: {lr: 0.02, weight_decay: 0.0}
  schedule: {warmup_steps: 0}
