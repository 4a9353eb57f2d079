"""Folders, containers, tables, split files and manifests, each read into one listing of files."""
