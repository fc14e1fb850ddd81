# cut the rate when validation stops improving
_target_: nlpexp.training.schedules.Plateau
warmup_steps: ${oc.select:tuned.schedule.warmup_steps,30}
patience: 1 # validations
factor: 0.25
