"""The version of this package, which any module may import."""

__version__ = "0.1.0"
