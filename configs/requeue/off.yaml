# The job runs once. The command that launched it resumes the run.
enabled: false
