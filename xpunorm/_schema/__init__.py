"""What the host and the kernels agree on: ops, operands, number formats and argument structs.

`setup.py` loads this package before torch is installed, so it does not import torch.
"""
