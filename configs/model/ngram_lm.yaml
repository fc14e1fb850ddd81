# @package _global_
# n-gram language model
defaults:
  - _self_
  - override /optimizer: null
  - override /schedule: null
  - override /init: null

task: ngrams
device: cpu

dataset:
  context: line # or stream: n-grams cross the ends of lines
  split_seed: 0 # selects the validation split, if none is given

model:
  _target_: nlpexp.models.ngram_lm.NgramLM
  order: 5
  smoothing: kneser_ney # or backoff, add_delta
  delta: null # of add_delta; null: 1
