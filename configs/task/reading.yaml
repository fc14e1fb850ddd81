# @package _global_
# The settings that every reader has.
defaults:
  - word_model
  - _self_

task: reading
