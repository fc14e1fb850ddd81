# any treebank of Universal Dependencies 2.16: dataset.treebank=Finnish-TDT
defaults:
  - shared/text
  - _self_

_target_: nlpexp.data.sources.Universal
holds: trees
treebank: ??? # as on universaldependencies.org: the language, a hyphen and its own name
