"""Launch tables: the shipped defaults, the user's file, and the tuner that writes them."""
