"""Captures a traced graph's work on a GPU once, and replays it, so that the host need not launch each kernel."""
