"""From the results of trials to one postprocessed, calibrated ensemble."""
