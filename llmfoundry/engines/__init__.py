"""Engines run backward, clipping and the update. One process, DDP, FSDP2 and DeepSpeed share one interface."""
