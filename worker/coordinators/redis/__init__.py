"""The Redis queue and reply log. docs/guarantees.md has the layout and what it promises."""
