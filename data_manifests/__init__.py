"""Manifests of public data sets, as TOML files. `featcache datasets` lists them."""
