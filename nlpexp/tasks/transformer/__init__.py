"""Pretrained Transformer encoders, as an embedder for the models of labelled sentences."""
