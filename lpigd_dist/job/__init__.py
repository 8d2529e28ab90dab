"""The job file, the data table and the validated job."""
