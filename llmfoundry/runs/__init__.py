"""The uses of a trained run: evaluating, generating, translating, exporting and reporting."""
