"""Reads what earlier releases stored: files, state dictionaries and pickles."""
