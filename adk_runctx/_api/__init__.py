"""All that the commands `optimize`, `compare` and `eval` do, without a terminal.

`run_job` loads the user's files, runs a job and reports on it. The commands and the functions in
`functions` are both thin shells over it.
"""
