# halve the rate every few epochs
_target_: nlpexp.training.schedules.Step
warmup_steps: ${oc.select:tuned.schedule.warmup_steps,30}
epochs: 1
factor: 0.5
