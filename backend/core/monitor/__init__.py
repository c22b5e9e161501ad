"""Watching a run from inside: asked / ran, throughput, alerts, the watchdog and trackers."""
