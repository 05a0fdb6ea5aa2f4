"""Picks a backend, keeps the programs that it made, and runs them."""
