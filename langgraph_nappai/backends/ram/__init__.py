"""Both kinds of storage, in the memory of this process."""
