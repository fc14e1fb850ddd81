# @package _global_
# word2vec vectors: skip-gram or CBOW
defaults:
  - /task: word_vectors
  - _self_
  - override /optimizer: row_adagrad
  - override /init: null

model:
  _target_: nlpexp.models.word2vec.Word2Vec
  architecture: skipgram # or cbow
  dim: 128
  window: 5 # words on each side
  dynamic_window: true # nearer words count more, as if each window's size were random
  subsample: 1e-3 # words more frequent than this are often skipped; 0: none are
  objective: negative_sampling # or softmax
  negatives: 5
  reuse_negatives: 16 # windows that each set of negatives serves, in the kernels
  export: null # centre, context or mean; null: the vectors that the model reads
  use_kernel: true # false: train through autograd, as other optimizers and the softmax do

trainer:
  batch_size: null # tokens a step; null: chosen for you

tuned:
  row_adagrad:
    lr: ${oc.select:tuned.${model.architecture}.row_adagrad_lr,1.0}
    initial_sum: 10.0
  sgd:
    lr: ${oc.select:tuned.${model.architecture}.sgd_lr,1.0}
  skipgram: {row_adagrad_lr: 0.5, sgd_lr: 0.04}
  cbow: {row_adagrad_lr: 0.75, sgd_lr: 0.15}
  adagrad: {lr: 0.15, initial_sum: 0.01}
  rmsprop: {lr: 0.015}
  adam: {lr: 0.03}
  adamw: {lr: 0.03, weight_decay: 0.0}
  schedule: {warmup_steps: 0}
  linear: {decay_share: 1.0}
