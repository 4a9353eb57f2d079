"""Proposes which column or level of folders means what, and reads a source by that layout."""
