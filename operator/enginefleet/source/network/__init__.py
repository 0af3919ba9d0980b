"""Makes HTTP requests, and holds every connection to the administrator's source policy."""
