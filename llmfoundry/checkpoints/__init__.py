"""Writing checkpoints, reading them back, and deciding whether a run can resume from one."""
