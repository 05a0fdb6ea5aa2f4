"""Measuring: what `xpunorm bench` and `xpunorm tune` share, and the benchmark itself."""
