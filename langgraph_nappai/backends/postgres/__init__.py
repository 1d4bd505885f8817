"""Checkpoints and transcripts on PostgreSQL."""
