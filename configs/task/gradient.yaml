# @package _global_
# The settings of every network that learns by autograd and is validated.
dataset:
  split_seed: 0 # selects the held-out part, if there is no validation data

trainer:
  patience: null # stop after this many validations without a new best
  micro_batches: 1 # accumulate each step's gradient over this many parts of the batch
  clip_norm: 1.0 # null: no clipping
  average_from: null # from this fraction of the run on, validate and save the mean of the weights
  log_layers: false # each parameter's gradient norm and histogram, for TensorBoard
  precision: auto # bf16 where the hardware has it, else fp32
  cuda_graph: null # replay each step as a CUDA graph; null: for the built-in models
