"""Training and using word vectors."""
