"""Conversations to text, with the parts that are learned marked."""
