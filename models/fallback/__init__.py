"""Running a model that has no native file, with transformers' own code."""
