# @package _global_
# LSTM language model
defaults:
  - shared/recurrent_lm
  - _self_

model:
  _target_: nlpexp.models.lstm_lm.LstmLM
  weight_dropout: ${by_device:0,0.25} # a GPU's layer is wider
