# @package _global_
# skip-gram tuned for analogies, on ten million tokens or more; it gains from a long run
defaults:
  - override /model: word2vec

model: {dim: 160, window: 10, subsample: 1e-4}
tuned:
  skipgram: {row_adagrad_lr: 0.4, sgd_lr: 0.03}
