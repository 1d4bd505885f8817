"""`history=`: keeping a transcript in sync with a thread."""
