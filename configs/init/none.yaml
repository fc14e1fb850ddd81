# the values that the model's constructor gives
_target_: nlpexp.nn.init.NoInit
