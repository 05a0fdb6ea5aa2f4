"""The formulas in torch ops."""
