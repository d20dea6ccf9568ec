"""`tritium tune`: which shapes to tune, the search, isolated trials, their log and the report."""
