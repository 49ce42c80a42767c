"""From a chat to what the model reads."""
