"""Recipes: TOML files that say what to train and how. The built-in ones lie in this folder."""

from widegauss.cli.recipes.recipe import Recipe, built_in_recipes, read_recipe

__all__ = ["Recipe", "built_in_recipes", "read_recipe"]
