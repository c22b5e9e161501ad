"""Where every process of ours begins. It is not for users, who have the `trainwright` command."""

import sys

from trainwright.backend.workers import PROGRAMS, run

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in PROGRAMS:
        sys.exit(f"Give one of Trainwright's own programs ({', '.join(PROGRAMS)}), or use the `trainwright` command.")
    run(*sys.argv[1:])
