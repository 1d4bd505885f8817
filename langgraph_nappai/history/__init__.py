"""The rules of a transcript. Nothing here does I/O; storage is asked through `storage`."""
