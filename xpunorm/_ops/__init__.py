"""The ops: the eager route, `torch.ops.xpunorm`, autograd and sharding."""
