"""What text generation optimizes: how rows become sequences, and how log-probabilities become a loss."""
