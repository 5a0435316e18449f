"""The images of rows: reading them, and knowing each by its content."""
