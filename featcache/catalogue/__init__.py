"""Joins a source's table to what reading its files has shown, and counts the result."""
