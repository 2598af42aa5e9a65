"""The web page: rendered on the server, from Frontend calls that are made with the viewer's own credentials."""

from perdure_web.app import application

__all__ = ["application"]
