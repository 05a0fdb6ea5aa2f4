"""The backends of `torch.compile`, which rewrite the graph that Dynamo traced to our ops."""
