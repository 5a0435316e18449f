"""The training loop, with evaluation, progress display and trackers."""
