"""Run every benchmark, or those named: `make bench ARGS="planning grid"`. It reports, and passes whatever they find."""

import subprocess
import sys

NAMES = (
    "planning",
    "local_plans",
    "accuracy",
    "overlap",
    "long_memory",
    "offload",
    "loading",
    "saving",
    "varying",
    "grid",
    "race",
    "turns",
    "fallback",
    "gain",
    "shares",
    "startup",
    "whole_script",
    "loops",
    "jobs",
    "generation",
    "families",
)

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"There is no benchmark {', '.join(sorted(unknown))}. Choose from {', '.join(NAMES)}.")
missed = []
for name in sys.argv[1:] or NAMES:
    print(f"\n## {name}\n", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False).returncode:
        missed.append(name)
print(f"\nMissed a target or failed: {', '.join(missed) or 'none'}")
