"""The standalone, residual-fused, gated and quantising norms. A call begins in entry.py."""
