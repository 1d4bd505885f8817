"""What the backends outside RAM share: a thread as rows, its cache, and holds across processes."""
