# @package _global_
# The settings that the recipes on a pretrained Transformer share.
embeddings:
  transformer: FacebookAI/roberta-base # English; FacebookAI/xlm-roberta-base has 100 languages

tuned:
  schedule: {warmup_steps: 100, max_warmup_share: 0.1}
  linear: {decay_share: 0.9}
  adamw: {lr: 0.001, weight_decay: 0.1, beta2: 0.98} # the head's rate; embeddings.lr is the encoder's
