"""How chats, tool calls and reasoning are spelled in a model's text."""
