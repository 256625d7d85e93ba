"""The world outside a session: sockets, threads and audio conversion."""
