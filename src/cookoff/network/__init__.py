"""A small neural network for tabular data.

`training` schedules a `run`, and returns a `predictor`. The compiled code is in `optimizer`,
`layers` and `embedding`, and is written with the instructions of `primitives`.
"""
