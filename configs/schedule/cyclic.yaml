# up and down in triangles, ending low
_target_: nlpexp.training.schedules.Cyclic
warmup_steps: ${oc.select:tuned.schedule.warmup_steps,30}
cycles: 3
floor: 0.05 # of the peak rate
