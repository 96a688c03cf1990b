"""Measures Outlay beside other agent frameworks, against one scripted server."""
