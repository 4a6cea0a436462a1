"""What a job's folder holds, and how each file is read and written."""
