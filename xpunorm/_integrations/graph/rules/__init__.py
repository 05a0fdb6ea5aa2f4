"""Each rule finds a few nodes that one of our calls can do, and asks the rewriter to replace them."""
