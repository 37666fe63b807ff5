"""Do once what the user's own `Dataset` would do in every epoch. Its code still makes every random draw."""
