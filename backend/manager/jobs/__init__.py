"""Long work that is not training: exports, reload checks and the playground."""
