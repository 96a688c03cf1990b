"""Turns files into texts and pictures, whose cost has a bound."""
