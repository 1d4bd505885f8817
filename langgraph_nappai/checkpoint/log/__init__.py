"""One thread as rows: reading them, writing them and caching them, on any backend."""
