"""From the user's rows to the training set and the folds of a search."""
