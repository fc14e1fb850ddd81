# @package _global_
# The settings that the built-in neural language models share.
defaults:
  - /task: language_model
  - _self_

model:
  dim: null # embedding size; null: as hidden, or chosen from the corpus and the time limit
  hidden: null # null: as dim, or chosen
  dropout: null # null: grows with the epochs
  embedding_dropout: 0 # drops every occurrence of a word in a row
  tied: true # one table for input and output words
  layer_norm: true
  unigram_bias: true # initialize the output bias to the log frequencies
  softmax: auto # exact or sampled, for training; auto samples if the vocabulary is large
  samples: 512 # words in the sampled softmax

tuned:
  adamw: {lr: 0.008, embedding_lr_scale: 2.0, beta1: 0.6, beta2: 0.998}
  adam: {lr: 0.004, embedding_lr_scale: 2.0, beta1: 0.6, beta2: 0.998}
  rmsprop: {lr: 0.002, embedding_lr_scale: 2.0}
  adagrad: {lr: 0.04, embedding_lr_scale: 2.0}
  sgd: {lr: 2.5, embedding_lr_scale: 3.0}
  xavier: {gain: 0.4}
