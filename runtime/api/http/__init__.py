"""The HTTP server: its routes, its metrics and how replies are sent."""
