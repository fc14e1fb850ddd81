# text8: 17 million tokens of Wikipedia, on one line
defaults:
  - shared/text
  - _self_

_target_: nlpexp.data.sources.Named
name: text8
holds: running text
tokenizer: whitespace
files:
  train:
    file: text8
    url: https://mattmahoney.net/dc/text8.zip
    sha256: 6e890197040d37d85beb962ae1f041ff1d9a9ca8d20c7d99c85027eebf51dca7
