"""Benchmarks. Each suite times kvfold beside its peers in one run, checks the outputs, and yields rows."""
