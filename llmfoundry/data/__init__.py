"""Files to rows, rows to token sequences, sequences to steps and micro-batches. Knows no model."""
