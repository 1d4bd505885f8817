"""The web page that shows threads and takes answers. It needs the `ui` extra."""
