"""IR to bytes."""
