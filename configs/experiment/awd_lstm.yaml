# @package _global_
# a wide LSTM with every regulariser of Merity et al. (2018), for half an hour, or 10 GPU minutes
defaults:
  - override /model: lstm_lm

model:
  dim: ${by_device:320,512}
  hidden: ${by_device:672,1024}
  layers: ${by_device:1,2}
  embedding_dropout: ${by_device:0.05,0.1}
  weight_dropout: ${by_device:0.25,0.5}
  activation_penalty: ${by_device:0.2,0.5}
  temporal_penalty: ${by_device:0.3,0.5}
  samples: 1024
trainer:
  max_seconds: ${by_device:1800,600}
  valid_steps: 5000
  checkpoint_seconds: 180
  average_from: 0.95
tuned:
  stream:
    batch_size: ${by_device:80,128}
    bptt: ${by_device:16,24}
  adamw:
    lr: ${by_device:0.006,0.005}
    embedding_lr_scale: 3.0
    weight_decay: ${by_device:0.13,0.2}
