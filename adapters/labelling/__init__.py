"""The labelling loop: a Python object, and a page that is a thin shell around it."""
