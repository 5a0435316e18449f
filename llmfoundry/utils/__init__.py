"""Errors, seeds and file handling that every other part uses."""
