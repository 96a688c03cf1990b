"""Spans, metrics and log lines, all read off the event stream."""
