"""Converters from each document format to sections of Markdown blocks."""
