"""The processes of a job: who they are, how they talk, and how they fail together."""
