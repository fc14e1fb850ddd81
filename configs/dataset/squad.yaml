# SQuAD v1.1: questions about Wikipedia; its dev set is the test set here
defaults:
  - shared/text
  - _self_

_target_: nlpexp.data.sources.Named
name: squad
holds: questions
files:
  train:
    file: train-v1.1.json
    url: https://rajpurkar.github.io/SQuAD-explorer/dataset/train-v1.1.json
    sha256: 3527663986b8295af4f7fcdff1ba1ff3f72d07d61a20f487cb238a6ef92fd955
    part: train-part-v1.1.json
  test:
    file: dev-v1.1.json
    url: https://rajpurkar.github.io/SQuAD-explorer/dataset/dev-v1.1.json
    sha256: 95aa6a52d5d6a735563366753ca50492a658031da74f301ac5238b03966972c9
