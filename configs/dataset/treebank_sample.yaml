# built in and offline: 300 model-labelled dependency trees
defaults:
  - shared/text
  - _self_

_target_: nlpexp.data.sources.Sample
holds: trees
file: treebank.conllu
