# @package _global_
# The settings that every neural language model has.
defaults:
  - gradient
  - pretrained
  - _self_

task: language_model

dataset:
  context: stream # or line: each line starts from an empty state

trainer:
  batch_size: ${oc.select:tuned.${dataset.context}.batch_size,1}
  bptt: ${oc.select:tuned.${dataset.context}.bptt,1}

tuned:
  stream:
    batch_size: ${by_device:64,128}
    bptt: ${by_device:12,24}
  line:
    batch_size: ${by_device:12,64}
    bptt: 48
