# RMSProp: steps scaled by the recent gradient size
_target_: nlpexp.training.optimizers.RMSProp
lr: ${oc.select:tuned.rmsprop.lr,0.001}
weight_decay: ${oc.select:tuned.rmsprop.weight_decay,0.0}
embedding_lr_scale: ${oc.select:tuned.rmsprop.embedding_lr_scale,1.0}
alpha: ${oc.select:tuned.rmsprop.alpha,0.99}
eps: ${oc.select:tuned.rmsprop.eps,1e-8}
