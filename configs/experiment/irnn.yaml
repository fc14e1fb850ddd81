# @package _global_
# a ReLU RNN whose recurrent matrix starts as the identity (Le et al. 2015)
defaults:
  - override /model: rnn_lm
  - override /init: identity

model:
  activation: relu
  activation_penalty: 0.1 # layer norm hides the size of the state, which would grow without end
tuned:
  adamw: {lr: 0.001, embedding_lr_scale: 12.0}
  xavier: {gain: 0.4}
