"""Both kinds of storage, on Apache Cassandra or Astra DB."""
