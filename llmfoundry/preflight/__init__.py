"""Checks and the plan. They need the tokenizer and the model's config, never its weights."""
