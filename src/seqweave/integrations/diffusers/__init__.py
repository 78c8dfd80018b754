"""Hints for diffusers' models and pipelines."""
