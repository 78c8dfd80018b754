"""Runs plans over `torch.distributed`."""
