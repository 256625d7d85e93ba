"""Takes frames, commands and the time, and gives frames and audio."""
