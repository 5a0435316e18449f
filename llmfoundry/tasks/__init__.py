"""What is learned: which model, how a row is encoded and laid out, the summed loss, and the metrics."""
