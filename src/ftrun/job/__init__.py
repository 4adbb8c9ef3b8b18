"""What a start found and decided, and how it finishes."""
