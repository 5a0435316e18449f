"""A task decides which model is built, how a row is encoded and batched, the summed loss, and the metrics."""
