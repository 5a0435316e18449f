"""Objectives that train on the model's own samples: their prompts, rollouts, rewards and losses."""
