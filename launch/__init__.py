"""Start covid-flax on one machine, Slurm, Cloud TPU or Ray. See docs/launchers.md."""
