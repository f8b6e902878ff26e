"""Asynchronous successive halving: the scheduler, the loop, the journal and the workers.

Nothing here depends on a particular model. Only `resources` imports scikit-learn.
"""
