"""The norms that are fused with a GEMM. A call begins in entry.py."""
