"""The page that `turnlog view` makes."""
