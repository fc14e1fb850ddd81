# @package _global_
# the recipe of word_language_model --tied in pytorch/examples
defaults:
  - override /model: lstm_lm
  - override /optimizer: sgd
  - override /schedule: plateau
  - override /init: uniform

model:
  dim: 200
  hidden: 200
  layers: 2
  dropout: 0.2
  locked_dropout: false
  weight_dropout: 0
  layer_norm: false
  unigram_bias: false
  softmax: exact
trainer: {batch_size: 20, bptt: 35, clip_norm: 0.25, precision: fp32}
schedule: {warmup_steps: 0}
init: {scale: 0.0707} # torch's default for an LSTM: 1 / sqrt(hidden)
tuned:
  sgd: {lr: 20.0, embedding_lr_scale: 1.0}
