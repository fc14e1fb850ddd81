# your own text, CSV, TSV, Excel, JSON or Parquet: dataset.train=FILE, DIRECTORY or GLOB
defaults:
  - shared/text
  - _self_

_target_: nlpexp.data.sources.Files
train: ???
valid: null # null: held out of train
test: null
encoding: utf-8
column: null # a name, or an index from 0; null: "text"
