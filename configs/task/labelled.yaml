# @package _global_
# The settings that every model of labelled sentences has.
defaults:
  - gradient
  - distill
  - _self_

dataset:
  valid_fraction: null # validate on this stratified share of the training data; null: the data set's own split, or about 5%
  fold_count: null # or cross-validate: the number of stratified folds
  fold: null # the fold to validate on, from 0; sweep over them with range(...)

trainer:
  batch_size: ${oc.select:tuned.batch_size,32} # examples a step, on average
