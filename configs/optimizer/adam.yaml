# Adam; weight_decay is an L2 penalty
_target_: nlpexp.training.optimizers.Adam
lr: ${oc.select:tuned.adam.lr,0.001}
weight_decay: ${oc.select:tuned.adam.weight_decay,0.0}
embedding_lr_scale: ${oc.select:tuned.adam.embedding_lr_scale,1.0}
beta1: ${oc.select:tuned.adam.beta1,0.9}
beta2: ${oc.select:tuned.adam.beta2,0.999}
eps: ${oc.select:tuned.adam.eps,1e-8}
