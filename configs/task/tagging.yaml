# @package _global_
# The settings that every tagger has.
defaults:
  - word_model
  - _self_

task: tagging

dataset:
  tag_column: null # a name, or an index from 0; null: the last, or CoNLL-U's upos
  labels: null # the names of tags that are numbers, in order

model:
  crf: null # learn a score for each pair of tags; null: unless there are very many tags
  loss: cross_entropy # or max_margin
  swap_entities: null # the probability that training replaces an entity with another; null: 0.3 on small data
