# log settings and scalars to Weights & Biases
wandb:
  _target_: nlpexp.training.loggers.WandbLogger
  # Every key is an argument of wandb.init.
  project: null # null: $WANDB_PROJECT, or nlpexp
  entity: null
  group: null
  name: null # null: the run directory's name
  mode: null # online or offline; null: $WANDB_MODE
