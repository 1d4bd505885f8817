"""Both kinds of storage, in a file that the processes of one machine may share."""
