"""The batch job: a file of requests in, a file of answers out. Start reading at job.py."""
