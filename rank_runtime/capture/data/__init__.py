"""The ways to go on in the middle of a loader: with its own batches, or with those that `rt.batches` seeds."""
