# the same rate throughout
_target_: nlpexp.training.schedules.Constant
warmup_steps: ${oc.select:tuned.schedule.warmup_steps,30}
