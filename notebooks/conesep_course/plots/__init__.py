"""Plots and widgets for the lessons. Nothing else in the library imports them."""
