"""What the log means: history, obligations, usage and latency, each a fold over records."""
