# stochastic gradient descent, with optional momentum
_target_: nlpexp.training.optimizers.SGD
lr: ${oc.select:tuned.sgd.lr,0.1}
weight_decay: ${oc.select:tuned.sgd.weight_decay,0.0}
embedding_lr_scale: ${oc.select:tuned.sgd.embedding_lr_scale,1.0}
momentum: ${oc.select:tuned.sgd.momentum,0.0}
