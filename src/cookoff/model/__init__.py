"""The fitted model: what predicts and what is saved. Imports no search and no scikit-learn."""
