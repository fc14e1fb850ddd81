# half a cosine, down to 0 at the limit
_target_: nlpexp.training.schedules.Cosine
warmup_steps: ${oc.select:tuned.schedule.warmup_steps,30}
max_warmup_share: ${oc.select:tuned.schedule.max_warmup_share,null} # of the run; null: no limit
