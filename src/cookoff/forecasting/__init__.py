"""What a model of time series stores of their history, and the features that it derives."""
