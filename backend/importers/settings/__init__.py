"""Settings that several tools spell alike."""
