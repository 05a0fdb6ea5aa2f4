"""`patch`: finds the norms in other people's models, and runs them on xpunorm."""
