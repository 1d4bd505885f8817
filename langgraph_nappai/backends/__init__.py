"""Each backend records rows and returns them. It decides nothing."""
