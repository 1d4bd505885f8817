"""What the tests share: graphs to run, and a launcher for real Cassandra servers."""
