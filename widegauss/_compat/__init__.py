"""All that the package knows of earlier releases: their files, pickles and import paths."""
