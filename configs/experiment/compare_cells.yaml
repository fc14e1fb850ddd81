# @package _global_
# a sweep (-m) of RNN, GRU and LSTM at equal parameters, steps and regularisers

model: {dim: 192, layer_weights: 400000, weight_dropout: 0}

hydra:
  sweeper:
    params:
      model: rnn_lm,gru_lm,lstm_lm
