"""The HTTP server: its routes, its metrics, and how responses are sent."""
