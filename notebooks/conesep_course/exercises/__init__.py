"""Checks for the lessons' exercises, one file a lesson."""
