"""Data sources, readers, splits, tokenizers and vocabularies. No module imports torch."""
