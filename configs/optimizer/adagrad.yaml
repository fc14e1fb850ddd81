# AdaGrad: a falling rate for each weight
_target_: nlpexp.training.optimizers.AdaGrad
lr: ${oc.select:tuned.adagrad.lr,0.05}
weight_decay: ${oc.select:tuned.adagrad.weight_decay,0.0}
embedding_lr_scale: ${oc.select:tuned.adagrad.embedding_lr_scale,1.0}
initial_sum: ${oc.select:tuned.adagrad.initial_sum,0.0} # of squared gradients
eps: ${oc.select:tuned.adagrad.eps,1e-10}
