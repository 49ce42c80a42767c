"""Turns a chat into what the model reads, and what it writes into answer, reasoning and calls."""
