"""What an app sets a call up with, checked before anything is dialled."""
