"""Ways into other people's models and frameworks."""
