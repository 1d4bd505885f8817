"""The rules of a checkpointer. They reach storage only through `log`."""
