"""`history=`: keeping a transcript in step with a thread."""
