"""Whether a response says no more than its exact answer, which is all that a detector scores."""
