"""Reaching a cluster: credentials, the driver, tables and prepared statements."""
