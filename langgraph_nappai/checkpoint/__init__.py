"""The rules of a checkpointer. Nothing here does I/O; storage is asked through `storage`."""
