"""Components for the Langflow editor, which finds them by `extension.json`."""
