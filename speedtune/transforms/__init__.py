"""A torchvision pipeline read into a neutral recipe, and the recipe run a batch at a time."""
