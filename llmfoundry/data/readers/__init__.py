"""Reads files into rows. Text is never converted to other types, and every row comes with its line number."""
