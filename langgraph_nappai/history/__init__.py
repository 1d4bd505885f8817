"""The rules of a transcript. They reach storage only through `backend.ChatBackend`."""
