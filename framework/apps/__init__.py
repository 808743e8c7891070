"""Programs built on any engine: jobs, `compare`, `bench`, the conformance kit and the command line."""
