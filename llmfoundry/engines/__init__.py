"""Backward, clipping, the update, and tensors by name: one process, DDP, FSDP2 or DeepSpeed behind one interface."""
