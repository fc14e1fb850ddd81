"""What taggers, parsers, classifiers and readers share."""
