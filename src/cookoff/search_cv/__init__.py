"""`ASHASearchCV`: successive halving for any scikit-learn regressor."""
