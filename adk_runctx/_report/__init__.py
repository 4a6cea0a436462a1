"""Shows a job to people: as it runs, as a summary and as a page."""
