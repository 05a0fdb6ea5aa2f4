"""SYCL kernels: planning in Python, then a launch through libsycl or the CUDA driver."""
