"""Langflow runs the text of these files anew for each flow, so they keep no state."""
