"""`Job` and `Comparison`. Start with `job_run`, which every run goes through."""
