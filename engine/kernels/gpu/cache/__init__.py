"""Spare VRAM as a cache of the experts in RAM. docs/expert-cache.md explains it."""
