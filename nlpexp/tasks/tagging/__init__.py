"""Sequence tagging: named entities and parts of speech."""
