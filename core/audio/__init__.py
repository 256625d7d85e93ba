"""Audio, which goes round the log: the microphone's queue and the listener's position."""
