"""Threads in an SQL database. Each kind of database brings a dialect and a connection."""
