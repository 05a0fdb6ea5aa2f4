"""Finds the norms in other people's models, and runs them on xpunorm."""
