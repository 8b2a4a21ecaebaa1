"""The process around us: imports, logs, progress, threads and the other processes of a job."""
