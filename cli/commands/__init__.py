"""A module for each command, and what they share."""


def file_or_stdin(name: str) -> str:
    return "/dev/stdin" if name == "-" else name
