"""Prompt/response and chat examples, and the indexed loader over them."""
