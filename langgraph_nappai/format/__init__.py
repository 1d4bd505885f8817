"""Values to bytes and back. CONTRIBUTING.md describes the result."""
