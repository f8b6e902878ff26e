"""Folds, test splits, and the keys that make rows dependent."""
