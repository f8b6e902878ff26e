"""Metrics, losses and target transformers."""
