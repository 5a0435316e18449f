"""What one does with a run: evaluate, generate, translate, export, report."""
