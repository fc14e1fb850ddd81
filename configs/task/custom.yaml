# @package _global_
# The settings of a user's subclass of nlpexp.Task. The model's YAML file names it as `task:`.
defaults:
  - labelled
  - _self_

task: ???
