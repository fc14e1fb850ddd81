# @package _global_
# The settings that every model of word vectors has.
task: word_vectors

evaluation:
  files: null # your own word pairs or analogies: a file, a directory or a glob
  encoding: utf-8 # of those files
  rank_by: null # the metric that ranks a sweep; null: your first file, or else analogy
