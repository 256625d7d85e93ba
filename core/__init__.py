"""Events, the log, the outbox and the engine. Nothing here awaits, reads a clock or knows a provider."""
