"""An app's own handler against a scripted provider."""
