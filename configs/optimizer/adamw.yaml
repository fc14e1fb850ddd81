# Adam with decoupled weight decay
_target_: nlpexp.training.optimizers.AdamW
lr: ${oc.select:tuned.adamw.lr,0.001}
weight_decay: ${by_teacher:${oc.select:tuned.adamw.weight_decay,null},null} # null: follows the data size
embedding_lr_scale: ${oc.select:tuned.adamw.embedding_lr_scale,1.0}
embedding_decay_scale: null # null: follows the data size if weight_decay does, else 1
beta1: ${oc.select:tuned.adamw.beta1,0.9}
beta2: ${oc.select:tuned.adamw.beta2,0.999}
eps: ${oc.select:tuned.adamw.eps,1e-8}
