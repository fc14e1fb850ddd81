# @package _global_
# The settings of every model of labelled sentences that embeds its words.
defaults:
  - labelled
  - pretrained
  - _self_

embeddings:
  transformer: null # a pretrained encoder in place of word vectors: a hub id, or a directory
  revision: null # its branch, tag or commit on the hub; null: main
  max_length: null # subwords in a window; null: the encoder's limit, up to 512
  lr: null # of its top layer; null: 6e-5 at a width of 768, and inversely proportional to it
  layer_decay: null # each layer's rate, as a fraction of the next one's; null: 0.9

model:
  dim: null # of a word's own vector; null: that of the pretrained vectors, or else the model's own
  spelling_dim: 64 # of its shape and affixes; 0: none
  character_dim: 0 # filters over its characters; 0: none
  dropout: 0.3
  word_dropout: 0.2 # the probability that training reads a word, a shape or an affix as unknown
  rare_word_dropout: 1.0 # one that occurs n times has a further probability, this / (this + n)

tuned:
  adamw: {lr: 0.0025, embedding_lr_scale: 3.0, weight_decay: 0.3}
  adam: {lr: 0.003, embedding_lr_scale: 4.0}
  rmsprop: {lr: 0.0015, embedding_lr_scale: 4.0}
  adagrad: {lr: 0.04, embedding_lr_scale: 3.0}
  sgd: {lr: 1.0, embedding_lr_scale: 8.0}
