"""Overloads the real server with mixed requests, and holds every reply to that of a solo run."""
