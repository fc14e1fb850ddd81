"""The built-in models, one per module."""

# Saved models hold these names rather than module paths, so that modules can move.
BUILT_IN = {
    "biaffine_parser": "nlpexp.models.biaffine_parser.BiaffineParser",
    "dependency_parser": "nlpexp.models.dependency_parser.DependencyParser",
    "glove": "nlpexp.models.glove.GloVe",
    "gru_lm": "nlpexp.models.gru_lm.GruLM",
    "linear_parser": "nlpexp.models.linear_parser.LinearParser",
    "lstm_classifier": "nlpexp.models.lstm_classifier.LstmClassifier",
    "lstm_lm": "nlpexp.models.lstm_lm.LstmLM",
    "lstm_reader": "nlpexp.models.lstm_reader.LstmReader",
    "lstm_tagger": "nlpexp.models.lstm_tagger.LstmTagger",
    "ngram_lm": "nlpexp.models.ngram_lm.NgramLM",
    "rnn_lm": "nlpexp.models.rnn_lm.RnnLM",
    "svd": "nlpexp.models.svd.Svd",
    "transformer_lm": "nlpexp.models.transformer_lm.TransformerLM",
    "window_lm": "nlpexp.models.window_lm.WindowLM",
    "window_ner": "nlpexp.models.window_ner.WindowNer",
    "word2vec": "nlpexp.models.word2vec.Word2Vec",
}
# Choices of `model=` that are settings of one of those, with a pretrained encoder.
RECIPES = (
    *("transformer_classifier", "transformer_parser"),
    *("transformer_reader", "transformer_tagger"),
)
