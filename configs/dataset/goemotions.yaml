# GoEmotions: Reddit comments, each with one or more of 28 emotions
defaults:
  - shared/text
  - _self_

_target_: nlpexp.data.sources.Named
name: goemotions
holds: classified texts
presets:
  multilabel:
    column: 0
    label_column: 1
    labels: [
      admiration, amusement, anger, annoyance, approval, caring, confusion, curiosity, desire,
      disappointment, disapproval, disgust, embarrassment, excitement, fear, gratitude, grief,
      joy, love, nervousness, optimism, pride, realization, relief, remorse, sadness, surprise,
      neutral,
    ]
files:
  train:
    file: train.tsv
    url: https://raw.githubusercontent.com/google-research/google-research/master/goemotions/data/train.tsv
    sha256: 1c254a142be5c00e80d819b9ae1bbd36d94b2eeb8f4b1271846508d57e57d9c5
  valid:
    file: dev.tsv
    url: https://raw.githubusercontent.com/google-research/google-research/master/goemotions/data/dev.tsv
    sha256: 575489c079c9de1097062a01738f998590d6b7ead66dd1c9fd1d2ba01fd8bc62
  test:
    file: test.tsv
    url: https://raw.githubusercontent.com/google-research/google-research/master/goemotions/data/test.tsv
    sha256: 0587b2dd8b27b97352adbfc3fb083d46005c8946657fdc2b1ca8b1cc7f1f8be4
