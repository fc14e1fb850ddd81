# a data set on the Hugging Face hub: dataset.id=OWNER/NAME
defaults:
  - shared/text
  - _self_

_target_: nlpexp.data.sources.Hub
id: ???
config: null
revision: null
valid: auto # the data set's own split, if it has one; null: held out of train
test: auto # likewise; null: none
column: null # a name, or an index from 0; null: "text", or its only column of text
