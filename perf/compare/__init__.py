"""`tritium compare`: verdicts on two results, a history or two git revisions."""
