"""Builds the device images and the launchers.

`setup.py` loads this package before torch is installed, so it imports neither torch nor the rest
of xpunorm.
"""
