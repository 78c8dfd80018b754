"""Attention kernels, and how tiles become calls to them."""
