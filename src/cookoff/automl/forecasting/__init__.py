"""Preparers for series and for trends, which transform a table around the ordinary search."""
