"""Takes a call from the public functions to a program: validation, the eager and traced routes, and autograd."""
