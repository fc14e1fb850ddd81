# @package _global_
# The settings that every classifier has.
defaults:
  - word_model
  - _self_

task: classification

dataset:
  label_type: null # multiclass, multilabel or regression; null: multiclass, or a named set's own
  label_column: null # a name, an index from 0, or a list of 0/1 columns; null: "label"
  labels: null # the names of labels that are numbers, in order

model:
  class_weights: null # balanced, or a mapping such as {spam: 5}; null: all 1
