"""The `widegauss` command: its recipes, its run folders and its report."""
