"""Arrays from files and from named data sets. `sources.py` picks the reader."""
