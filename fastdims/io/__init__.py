"""Users' files: one reader for each kind, and one rule for writing."""
