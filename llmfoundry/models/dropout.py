"""Turns dropout off in a model that stays in training mode, which activation checkpointing needs."""

import torch


def disable_dropout(model: torch.nn.Module) -> None:
    """Sets every dropout probability to zero. The config is unchanged, so the saved model keeps its dropout."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        # Attention, and some models' layers, keep the dropout probability as a plain number.
        for name, value in vars(module).items():
            if "dropout" in name and isinstance(value, float):
                setattr(module, name, 0.0)
