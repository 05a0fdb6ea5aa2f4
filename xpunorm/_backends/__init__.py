"""One small interface (base.py) and three implementations, none of which imports another."""
