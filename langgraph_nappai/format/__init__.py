"""Values to bytes and back. docs/stored-format.md describes the result."""
