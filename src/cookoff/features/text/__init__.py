"""Features learned from the tokens of text, of large categories and of sparse matrices."""
