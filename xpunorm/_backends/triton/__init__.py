"""Triton kernels. Triton itself is imported only once a call needs it."""
