# flat, then straight down to 0 at the limit
_target_: nlpexp.training.schedules.Linear
warmup_steps: ${oc.select:tuned.schedule.warmup_steps,30}
max_warmup_share: ${oc.select:tuned.schedule.max_warmup_share,null} # of the run; null: no limit
decay_share: ${oc.select:tuned.linear.decay_share,0.8} # of the run
