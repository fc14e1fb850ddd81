# @package _global_
# small causal transformer language model
defaults:
  - shared/neural_lm
  - _self_

model:
  _target_: nlpexp.models.transformer_lm.TransformerLM
  layers: 2
  heads: 4
  window: 48 # tokens that each layer attends to

tuned:
  stream:
    batch_size: ${by_device:24,96}
    bptt: 32
  adamw: {lr: 0.003, embedding_lr_scale: 4.0, weight_decay: 0.1}
  xavier: {gain: 1.0}
