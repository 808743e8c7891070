"""What the reports of `compare`, `check` and `bench` share."""
