"""Language modeling: predicting the next token."""
