"""What a log is made of: events, the values in them, records, and the protocol of a store."""
