"""Seeded simulations of what featcache promises. tests/test_promises.py runs a quick part."""
