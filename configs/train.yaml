defaults:
  - _self_
  - dataset: wikipedia_sample
  - optimizer: adamw
  - schedule: linear
  - init: xavier
  - model: lstm_lm
  - callbacks: null
  - experiment: null
  - override hydra/job_logging: none # each run writes its own train.log
  - override hydra/hydra_logging: none

seed: 0
device: auto # or cpu, cuda, mps
threads: null # null: one for each core
data_dir: null # a directory of named data sets; null: $NLPEXP_DATA
resume: null # a run directory, to resume in it
init_from: null # a run directory, to start from its weights

trainer:
  # The first limit to be reached ends the run. With none, the model picks its own length.
  max_epochs: null
  max_steps: null
  max_seconds: null
  valid_steps: null # validate every so many steps; null: every epoch
  checkpoint_seconds: 60
  monitor: null # the validation metric that selects the best weights; null: the task's
  monitor_mode: null # min or max; null: by the metric's name

hydra:
  output_subdir: null
  job:
    name: train
    chdir: false
  run:
    dir: "" # empty: a new directory in outputs/
  sweep:
    dir: "" # likewise
    subdir: "" # empty: named after the overrides that vary
