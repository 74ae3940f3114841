"""What can be set, the recipes and defaults that supply values, and the one function that resolves them."""
