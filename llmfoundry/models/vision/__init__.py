"""Images in a model: the processor, the tower and its features."""
