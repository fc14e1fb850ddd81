# @package _global_
# The settings of the recurrent language models.
defaults:
  - neural_lm
  - _self_

model:
  layers: 1
  layer_weights: null # instead of hidden: the maximum parameter count between embeddings and softmax
  locked_dropout: true # one mask for all time steps
  weight_dropout: 0 # of the recurrent matrices
  activation_penalty: 0 # on the square of the top layer's output
  temporal_penalty: 0 # on the square of its change from step to step
