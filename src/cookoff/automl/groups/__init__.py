"""Groups of dependent rows: inferred before any split, and looked up at prediction."""
