"""The web page. It is rendered here, and reaches the engine only through Frontend's calls, as whoever is looking."""

from perdure_web.app import application

__all__ = ["application"]
