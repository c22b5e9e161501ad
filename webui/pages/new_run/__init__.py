"""The New run page: pick a model, drop a file, see which tokens are trained, press Start."""
