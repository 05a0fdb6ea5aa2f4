"""Reads and writes the JSON files that users keep, and holds the shipped launch tables."""
