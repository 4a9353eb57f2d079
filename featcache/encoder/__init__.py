"""Encoders: the protocol, one module for each library, and what runs any of them on a device."""
