"""`xpunorm tune`: measures launch configurations, and makes table entries of the winners."""
