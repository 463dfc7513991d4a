"""Eviction: when it is due, and which tokens survive."""
