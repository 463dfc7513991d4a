"""Files and what people type. `header` and `sizes` need no torch, so nothing is imported here."""
