"""What autoscaling costs and how often it is on time. docs/project/benchmarks.md has the method."""
