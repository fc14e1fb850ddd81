# @package _global_
# fast tagger of entities, from a window of words
defaults:
  - /task: tagging
  - _self_
  - override /dataset: entities_sample

model:
  _target_: nlpexp.models.window_ner.WindowNer
  window: 3 # words on each side
  combine: concatenate # or average, which ignores word order
  hidden: 128
  layers: 1 # hidden layers; 0 gives a linear model
  activation: relu # or tanh, hard_tanh, sigmoid

tuned:
  batch_size: ${by_device:64,128}
  adamw:
    lr: ${by_device:0.0025,0.0035}
    weight_decay: ${by_device:0.3,0.45}
