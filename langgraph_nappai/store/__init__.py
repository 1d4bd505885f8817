"""Long-term memory: LangGraph's `BaseStore` on Cassandra."""
