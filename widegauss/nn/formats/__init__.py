"""The file formats of a model, one file for each version. Nothing is pickled."""
