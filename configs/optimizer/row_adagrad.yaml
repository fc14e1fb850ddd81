# row-wise AdaGrad: a falling rate for each row, such as a word's vector
_target_: nlpexp.training.optimizers.RowAdaGrad
lr: ${oc.select:tuned.row_adagrad.lr,0.05}
weight_decay: ${oc.select:tuned.row_adagrad.weight_decay,0.0}
embedding_lr_scale: ${oc.select:tuned.row_adagrad.embedding_lr_scale,1.0}
initial_sum: ${oc.select:tuned.row_adagrad.initial_sum,0.0} # of mean squared gradients
eps: ${oc.select:tuned.row_adagrad.eps,1e-10}
