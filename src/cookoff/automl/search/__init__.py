"""The search of `AutoRegressor`: which trial runs next, how it runs, and how a run resumes."""
