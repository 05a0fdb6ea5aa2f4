"""Builds the device images and the launchers.

`setup.py` loads this package before torch is installed, so it imports neither torch nor any of
xpunorm but `_schema`.
"""
