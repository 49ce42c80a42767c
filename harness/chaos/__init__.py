"""Puts replies through faults of every kind, and checks each against an undisturbed run."""
