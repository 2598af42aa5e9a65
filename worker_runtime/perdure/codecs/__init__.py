"""Payload codecs: they change every payload on its way to the server, and change it back on its way from there."""
