# @package _global_
# The settings of every network that can start from pretrained word vectors.
embeddings:
  source: null # a run, or a word2vec, GloVe or fastText file, to start the embeddings from
  model: null # or else train the vectors first: word2vec, glove or svd
  corpus: null # the text to train them on; null: the Wikipedia sample
  encoding: utf-8 # of that text, or of a text file of vectors
  freeze: false
