# @package _global_
# word vectors from the SVD of co-occurrence counts
defaults:
  - /task: word_vectors
  - _self_
  - override /optimizer: null
  - override /schedule: null
  - override /init: null

device: cpu # SciPy solves it

model:
  _target_: nlpexp.models.svd.Svd
  dim: 128
  context: window # or document: count words by line
  window: 4 # words on each side
  ramp: linear # nearer words count more; or harmonic, flat
  weighting: ppmi # or raw, log, capped, pearson
  stop_words: null # english, a file of words, or a list
  singular_power: 0.5 # the vectors are U × S ** singular_power
