"""The one loop, with its optimizers, schedules, checkpoints and logs."""
