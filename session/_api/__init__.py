"""What an app calls: `connect`, `resume`, `Session` and `replay`."""
